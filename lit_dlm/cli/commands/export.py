"""Write a folder that transformers or a server reads, with a model card."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import GenerationConfig

from lit_dlm.cli.flags import Flags, boolean
from lit_dlm.cli.model_card import CARD_FILE, model_card
from lit_dlm.config.arguments import trust_flags
from lit_dlm.console import suggest
from lit_dlm.engine.sampler import Sampler
from lit_dlm.errors import explain_out_of_memory, require
from lit_dlm.methods.base import Method
from lit_dlm.methods.exporting import Export
from lit_dlm.methods.loading import load
from lit_dlm.storage.exports import check_free, new_folder, write_backbone
from lit_dlm.storage.formats import write_description
from lit_dlm.storage.settings import to_json
from lit_dlm.storage.sources import open_source

log = logging.getLogger(__name__)

DTYPES = ("float32", "bfloat16", "float16")


def main(args: list[str]) -> None:
    add = (parser := Flags("export", __doc__)).add_argument
    add("model", help="A run folder, model folder, checkpoint or Hub name.")
    add("folder", type=Path, help="A new or empty folder.")
    add("--layout", help="For a method that has several. The default is the one that most programs read.")
    add("--target", help="A drafter's, if it has moved or the drafter does not name it.")
    add("--dtype", choices=DTYPES, default="float32", help="The default, float32, is exact. The others halve the size.")
    add(
        "--trust_classes", type=boolean, default=False, metavar="true|false", help="Allow classes from outside lit_dlm."
    )
    given = parser.read(args[1:])
    folder, dtype = given.folder.expanduser(), getattr(torch, given.dtype)
    moved = {"target": given.target} if given.target else {}
    check_free(folder)
    with explain_out_of_memory("loading the model", "the memory that other programs use"):
        model = load(given.model, device="cpu", dtype=dtype, trust_classes=given.trust_classes, **moved)
    export, source = _choose(model, given.layout), open_source(given.model)
    chat = {"chat_template_kwargs": model.chat_template_kwargs, "tools": model.tools}
    init_args = to_json({**export.init_args, **chat, "sampler": export.sampler})
    card = model_card(folder.resolve().name, model, export, source, given.dtype)
    generation = _generation_config(export.sampler, model.codec.stop_token_ids, model.tokenizer.pad_token_id)
    with new_folder(folder) as partial:
        if export.write is None:
            write_backbone(partial, model.backbone, generation, export.config_changes)
        else:
            partial.mkdir(exist_ok=True)
            export.write(partial, dtype)
        method = {"class_path": export.class_path, "init_args": init_args}
        write_description(partial, model.tokenizer, method=method, step=source.step, refers_to=model.refers_to)
        for name, text in {**export.files, CARD_FILE: card}.items():
            (partial / name).write_text(text, encoding="utf-8")
    for warning in export.warnings:
        log.warning(warning)
    log.info(f"The export is in {folder}. Its {CARD_FILE} says what it holds, and how other programs open it.")
    if export.commands:
        print(export.commands(str(folder)))
    suggest("generate", folder, *trust_flags(method))


def _choose(model: Method, layout: str | None) -> Export:
    if layout is None:
        return model.as_export()
    others = f"choose from {', '.join(model.export_layouts)}" if model.export_layouts else "leave --layout out"
    require(layout in model.export_layouts, f"{type(model).__name__} has no layout {layout!r}: {others}.")
    return getattr(model, model.export_layouts[layout])()


def _generation_config(sampler: Sampler, stop_token_ids: Sequence[int], pad_token_id: int | None) -> GenerationConfig:
    """Made anew: the backbone's own may sample or penalise where our decoding does not, and miss the end of a turn."""
    sampling = {"temperature": float(sampler.temperature), "top_k": sampler.top_k, "top_p": sampler.top_p}
    return GenerationConfig(
        max_new_tokens=sampler.max_new_tokens,
        eos_token_id=list(stop_token_ids) or None,
        pad_token_id=next(iter(stop_token_ids), None) if pad_token_id is None else pad_token_id,
        do_sample=bool(sampler.temperature),
        **(sampling if sampler.temperature else {}),
    )
