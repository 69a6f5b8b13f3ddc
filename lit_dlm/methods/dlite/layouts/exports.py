"""A `DLiteDrafter`'s export."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from lit_dlm.errors import require
from lit_dlm.methods.dlite.layouts.configs import DLITE, SPECULATORS, Z_LAB, DrafterLayout, causality, kind_of, windows
from lit_dlm.methods.dlite.layouts.engines import TAPPED, Served, served_name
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
        f"Train one with --config {layout.example(model)} as a second config"
        + f", or with {Z_LAB.example(model)} for vLLM, SGLang or llama.cpp" * (layout is DLITE)
        + ".",
    )
    config = layout.config(model)
    init_args = {name: value for name, value in model.settings()["init_args"].items() if name != "backbone"}
    export = partial(
        Export,
        class_path="lit_dlm.DLiteDrafter",
        sampler=model.sampler,
        init_args=init_args,
        write=partial(_write, model, config),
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
        warnings=(*served.warnings(), *_doubts(model)),
    )


def _doubts(model: Any) -> list[str]:
    """What may go wrong in any engine."""
    family, window = model.backbone.transformer.config.model_type, min(filter(None, windows(model)), default=math.inf)
    doubts = {
        f"An engine has to expose the target's layers, which we have not seen for a {family}.": family not in TAPPED,
        "The commands serve the target without its config_overrides, for which this drafter was trained.": (
            model.config_overrides
        ),
        f"vLLM counts the window of {window} from each query, so a round's later positions will see much less.": (
            window < 4 * model.draft_length
        ),
    }
    return [doubt for doubt, applies in doubts.items() if applies]


def _write(model: Any, config: dict[str, Any], folder: Path, dtype: torch.dtype) -> None:
    weights = to_foreign(model.drafter, model.backbone, model.vocabulary)
    cast = {name: x.to(dtype if x.is_floating_point() else x.dtype, copy=True) for name, x in weights.items()}
    save_file(cast, folder / "model.safetensors", {"format": "pt"})
    stated = {**config, "dtype": str(dtype).removeprefix("torch.")}
    (folder / "config.json").write_text(json.dumps(stated, indent=2) + "\n")
    if model.has_own_mask:
        mask = model.drafter.mask_embedding.to(dtype, copy=True)
        torch.save({"mask_token_id": model.mask_token_id, "embedding": mask}, folder / "mask_embedding.pt")
