"""Evaluating one entry, and gathering the harness's results and ours into one record."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import jinja2
from lm_eval.evaluator import evaluate

from lit_dlm.errors import UserError, first_line
from lit_dlm.evaluation.harness.model import Example, HarnessLM
from lit_dlm.evaluation.harness.suite import Entry
from lit_dlm.evaluation.harness.tasks import seed_as_the_harness_does
from lit_dlm.storage.settings import to_json

PROMPT_END = 2000  # characters in a record: a prompt of LongBench has millions


def run_entry(lm: HarnessLM, entry: Entry, loaded: dict[str, Any]) -> dict[str, Any]:
    """`loaded` is what `tasks.load` gave, which has refused code that may not run."""
    seed_as_the_harness_does()
    try:
        results = evaluate(
            lm=lm,
            task_dict=loaded,
            limit=entry.limit,
            apply_chat_template=entry.chat,
            fewshot_as_multiturn=entry.chat,
            confirm_run_unsafe_code=True,
        )
    except jinja2.TemplateError as error:
        raise UserError(
            f"A row does not fit the template of {', '.join(loaded['tasks'])}: {first_line(error)}."
        ) from error
    parts = {}
    for name, task in loaded["tasks"].items():
        examples = lm.examples[name]
        sampler = next(iter(examples.values())).sampler
        parts[name] = {
            "examples": len(examples),
            "shots": task.config.num_fewshot,
            "version": results["versions"].get(name),
            "sampler": to_json(sampler),
            "metrics": _metrics(results["results"].get(name, {})),
            "figures": lm.figures(name),
            "records": _records(results["samples"][name], examples),
        }
    # The outermost group comes first. A tag has none, and so no metrics of its own unless it is one task.
    whole = next(iter(loaded.get("groups") or (parts if len(parts) == 1 else ())), None)
    return {
        "examples": sum(part["examples"] for part in parts.values()),
        "metrics": _metrics(results["results"].get(whole, {})),
        "figures": lm.figures(*parts),
        "parts": parts,
    }


def _metrics(result: dict[str, Any]) -> dict[str, Any]:
    """Those named `metric,filter`, with their standard errors where there are any."""
    return {key: value for key, value in result.items() if "," in key and value != "N/A"}


def _records(samples: Iterable[dict[str, Any]], examples: dict[int, Example]) -> list[dict[str, Any]]:
    """The harness has a sample for each example and filter. A record is of an example."""
    records: dict[int, dict[str, Any]] = {}
    for sample in samples:
        if (doc_id := sample["doc_id"]) not in records:
            records[doc_id] = {
                **{key: sample[key] for key in ("doc_id", "doc_hash", "prompt_hash", "target")},
                "prompt_end": sample["arguments"][0][0][-PROMPT_END:],
                "tokens_cut": examples[doc_id].tokens_cut,
                "responses": [response for own in sample["resps"] for response in own],
                "answers": [asdict(answer) for answer in examples[doc_id].answers],
                "metrics": {},
            }
        records[doc_id]["metrics"] |= {f"{name},{sample['filter']}": sample[name] for name in sample["metrics"]}
    return list(records.values())
