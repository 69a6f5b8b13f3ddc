"""Our autoregressive model against the harness's own `hf` model, on SmolLM2 and real data. It takes minutes.

python -m tests.evaluation.harness.parity ARC_EASY_FILE GSM8K_FILE
"""

import sys

import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM

import lit_dlm
from lit_dlm.evaluation.harness import HarnessLM, tasks
from lit_dlm.evaluation.harness.suite import Entry
from tests.tiny import SMOL

ARC_FIELDS = {"doc_to_text": "{{query}}\nAnswer:", "doc_to_choice": "choices", "doc_to_target": "gold"}


def evaluated(lm, name, entry):
    [task] = tasks.load(name, entry, run_code=False)["tasks"].values()
    options = {"limit": entry.limit, "apply_chat_template": entry.chat, "task_manager": tasks.task_manager()}
    results = simple_evaluate(model=lm, tasks=[task], **options)
    print(type(lm).__name__, results["results"][name], flush=True)
    by_example = {sample["doc_id"]: sample["resps"] for sample in results["samples"][name]}
    return [response for requests in by_example.values() for [response] in requests]


def both_models():
    ours = HarnessLM(lit_dlm.load(SMOL, device="cpu", dtype=torch.float32), batch_size=10)
    return ours, HFLM(SMOL, dtype="float32", batch_size=10, device="cpu")


def compare_generations(models, source, chat):
    entry = Entry(source=source, shots=0, max_new_tokens=64, limit=20, chat=chat)
    ours, theirs = (evaluated(lm, "gsm8k", entry) for lm in models)
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    print(f"{same} of {len(ours)} generations are the same, of {sum(map(len, ours))} characters.", flush=True)


def compare_likelihoods(models, source):
    ours, theirs = (evaluated(lm, "arc_easy", Entry(source=source, config=ARC_FIELDS)) for lm in models)
    pairs = list(zip(ours, theirs, strict=True))
    print(f"{len(pairs)} log-likelihoods differ by at most {max(abs(a[0] - b[0]) for a, b in pairs):.2g}.")
    print(f"is_greedy agrees on {sum(a[1] == b[1] for a, b in pairs)}, and is true of {sum(b[1] for b in theirs)}.")


if __name__ == "__main__":
    arc_easy, gsm8k = sys.argv[1:]
    models = both_models()
    for chat in (False, True):
        compare_generations(models, gsm8k, chat)
    compare_likelihoods(models, arc_easy)
