"""Write a folder that transformers or a server reads, with a model card."""

import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from lit_dlm.cli.adapter_export import PEFT, adapter_export
from lit_dlm.cli.flags import Flags, boolean
from lit_dlm.cli.model_card import CARD_FILE, model_card
from lit_dlm.config.arguments import trust_flags
from lit_dlm.console import each_warning_once, suggest
from lit_dlm.engine.sampler import Sampler
from lit_dlm.errors import explain_out_of_memory, require
from lit_dlm.escaping import for_terminal
from lit_dlm.methods.base import Method
from lit_dlm.methods.exporting import Export
from lit_dlm.methods.loading import load
from lit_dlm.storage.exports import check_finite, check_free, new_folder, write_backbone
from lit_dlm.storage.formats import write_description
from lit_dlm.storage.hub import check_repository, upload
from lit_dlm.storage.settings import to_json
from lit_dlm.storage.sources import open_source

log = logging.getLogger(__name__)

DTYPES = ("float32", "bfloat16", "float16")


@each_warning_once()
def main(args: list[str]) -> None:
    given = _parse(args[1:])
    folder, dtype = given.folder.expanduser(), getattr(torch, given.dtype)
    check_free(folder)
    source = open_source(given.model)
    require(
        given.target is None or source.refers_to,
        f"{source} is no drafter, so it has no target: leave --target out. An adapter's base model is --base.",
    )
    moved = {} if given.target is None else {"target": given.target}
    with explain_out_of_memory("loading the model", "the memory that other programs use"):
        model = load(given.model, device="cpu", dtype=dtype, trust_classes=given.trust_classes, **moved)
        entries: dict[str, Any] = {"step": source.step, "refers_to": model.refers_to}
        if given.layout == PEFT:
            generation = _generation_config(model.sampler, model)
            export, entries["adapts"] = adapter_export(model, source, given.base, dtype, generation)
        else:
            export = _choose(model, given.layout)
    chat = {"chat_template_kwargs": model.chat_template_kwargs, "tools": model.tools}
    init_args = to_json({**export.init_args, **chat, "sampler": export.sampler})
    method = {"class_path": export.class_path, "init_args": init_args}
    card = model_card(folder.resolve().name, model, export, source, given.dtype)
    with new_folder(folder) as partial:
        if export.write is None:
            write_backbone(partial, model.backbone, _generation_config(export.sampler, model), export.config_changes)
        else:
            partial.mkdir(exist_ok=True)
            export.write(partial, dtype)
        check_finite(partial)
        write_description(partial, model.tokenizer, method=method, **entries)
        for name, text in {**export.files, CARD_FILE: card}.items():
            (partial / name).write_text(text, encoding="utf-8")
    for warning in export.warnings:
        log.warning(warning)
    log.info(f"The export is in {folder}. Its {CARD_FILE} says what it holds, and how other programs open it.")
    if export.commands:
        # Alone on stdout, and by the whole path: a server is started in another shell.
        print(for_terminal(export.commands(str(folder.resolve()))), flush=True)
    if given.push_to_hub is not None:
        log.info(f"It is uploaded to {upload(folder, given.push_to_hub)}")
    if not model.decoding_obstacle():
        suggest("generate", folder, *trust_flags(method))


def _parse(args: list[str]) -> Namespace:
    add = (parser := Flags("export", __doc__)).add_argument
    add("model", help="A run folder, model folder, checkpoint or Hub name.")
    add("folder", type=Path, help="A new or empty folder.")
    add("--layout", help=f"One of the method's, or {PEFT} for a LoRA run's adapter. By default the most widely read.")
    add("--target", help="A drafter's, if it has moved or the drafter does not name it.")
    add("--base", help="An adapter's base model, if it has moved or is on the Hub by now.")
    add("--dtype", choices=DTYPES, default="float32", help="The default, float32, is exact. The others halve the size.")
    add("--push_to_hub", metavar="NAME", help="Upload the folder to this repository. A new one is private.")
    add(
        "--trust_classes", type=boolean, default=False, metavar="true|false", help="Allow classes from outside lit_dlm."
    )
    given = parser.read(args)
    require(given.base is None or given.layout == PEFT, f"--base is only for --layout {PEFT}.")
    if given.push_to_hub is not None:
        check_repository(given.push_to_hub)
    return given


def _choose(model: Method, layout: str | None) -> Export:
    if layout is None:
        return model.as_export()
    others = f"choose from {', '.join(model.export_layouts)}" if model.export_layouts else "leave --layout out"
    require(
        layout in model.export_layouts,
        f"{type(model).__name__} has no layout {layout!r}: {others}. A run with LoRA also has {PEFT}.",
    )
    return getattr(model, model.export_layouts[layout])()


def _generation_config(sampler: Sampler, model: Method) -> GenerationConfig:
    """Made anew: the backbone's own may sample or penalise where our decoding does not, and miss the end of a turn."""
    stop_token_ids, pad_token_id = model.codec.stop_token_ids, model.tokenizer.pad_token_id
    sampling = {"temperature": float(sampler.temperature), "top_k": sampler.top_k, "top_p": sampler.top_p}
    return GenerationConfig(
        max_new_tokens=sampler.max_new_tokens,
        eos_token_id=list(stop_token_ids) or None,
        pad_token_id=next(iter(stop_token_ids), None) if pad_token_id is None else pad_token_id,
        do_sample=bool(sampler.temperature),
        **(sampling if sampler.temperature else {}),
    )
