"""A `DLiteDrafter`'s export."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from lit_dlm.errors import require
from lit_dlm.methods.dlite.layouts.configs import DLITE, SPECULATORS, Z_LAB, DrafterLayout, causality, kind_of
from lit_dlm.methods.dlite.layouts.engines import Served, served_name
from lit_dlm.methods.dlite.layouts.weights import to_foreign
from lit_dlm.methods.exporting import Export

NAMES = {"dflash": "DFlash", "dspark": "DSpark"}
DLITE_USAGE = (
    "This is the layout of [the authors' code](https://github.com/SJTU-DAI-Sys/DLite), in which it has not been tried. "
    "No release of vLLM, SGLang or llama.cpp serves DLite."
)


def drafter_export(model: Any, layout: DrafterLayout) -> Export:
    found = [change for change, is_needed in layout.obstacles(model).items() if is_needed]
    require(
        not found,
        f"This drafter cannot be exported in {layout.title}: {'; '.join(found)}. "
        f"Train one with --config {layout.example} as a second config"
        + f", or with {Z_LAB.example} for vLLM, SGLang or llama.cpp" * (layout is DLITE)
        + ".",
    )
    config = layout.config(model)
    init_args = {name: value for name, value in model.settings()["init_args"].items() if name != "backbone"}
    export = partial(
        Export,
        class_path="lit_dlm.DLiteDrafter",
        sampler=model.sampler,
        init_args=init_args,
        write=partial(_write, model, layout, config),
    )
    if layout is DLITE:
        return export(f"A DLite drafter in {layout.title}. It needs its target.", DLITE_USAGE)
    served = Served(
        kind=kind_of(model),
        target=served_name(model.target),
        draft_length=model.draft_length,
        is_speculators=layout is SPECULATORS,
        has_draft_vocabulary=len(model.vocabulary) < model.backbone.vocab_size,
        anchor_predicts=model.anchor_predicts,
        mixes_causality=causality(model) == "mixed",
    )
    return export(
        f"A {NAMES[served.kind]} drafter for speculative decoding, in {layout.title}. It needs its target.",
        "These commands serve the target with it. llama.cpp's converter is in its source folder.",
        commands=served.commands,
        warnings=served.warnings(),
    )


def _write(model: Any, layout: DrafterLayout, config: dict[str, Any], folder: Path, dtype: torch.dtype) -> None:
    weights = to_foreign(model.drafter, model.backbone, model.vocabulary)
    cast = {name: x.to(dtype if x.is_floating_point() else x.dtype, copy=True) for name, x in weights.items()}
    save_file(cast, folder / "model.safetensors", {"format": "pt"})
    stated = {**config, "dtype": str(dtype).removeprefix("torch.")}
    (folder / "config.json").write_text(json.dumps(stated, indent=2) + "\n")
    mask = model.drafter.mask_embedding.to(dtype)
    if not mask.equal(model.backbone.token_embeddings[model.mask_token_id].to(dtype)):
        require(
            layout is Z_LAB and kind_of(model) == "dflash",
            f"This drafter came with a mask embedding of its own, which engines read only for DFlash in {Z_LAB.title}.",
        )
        torch.save({"mask_token_id": model.mask_token_id, "embedding": mask.clone()}, folder / "mask_embedding.pt")
