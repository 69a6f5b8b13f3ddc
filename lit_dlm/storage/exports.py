"""Writing a model in the form that other programs read."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import GenerationConfig

from lit_dlm.backbone.model import Backbone
from lit_dlm.errors import require
from lit_dlm.storage.atomic import replacing
from lit_dlm.storage.locks import sole_writer
from lit_dlm.storage.transformer_files import HEAD


def check_free(folder: Path) -> None:
    """Not even an earlier export is replaced: its card may have been edited, or it may be a repository by now."""
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} exists and is not an empty folder, so it will not be replaced: name another, or delete it.",
    )
    require(folder.resolve() != Path.cwd(), "An export takes the place of its folder: name one that you are not in.")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields where to write. `folder` appears whole or not at all."""
    real = folder.resolve()
    lock = sole_writer(real)
    with lock, replacing(real) as partial:
        yield partial
        check_free(folder)


def check_finite(folder: Path) -> None:
    """Every tensor of its safetensors files, as it was written."""
    for path in sorted(folder.rglob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                weight = file.get_tensor(name)
                dtype = str(weight.dtype).removeprefix("torch.")
                require(weight.isfinite().all(), f"{name} is not finite in {dtype}, so nothing was exported.")


def write_backbone(
    folder: Path, backbone: Backbone, generation: GenerationConfig, config_changes: Mapping[str, Any]
) -> None:
    """With adapters merged, in the backbone's dtype. If the changes untie the head, it is written as a copy."""
    weights = backbone.plain_weights()
    if config_changes.get("tie_word_embeddings") is False:
        weights[HEAD] = weights[HEAD].clone()
    backbone.transformer.save_pretrained(folder, state_dict=weights)
    generation.save_pretrained(folder)
    file = folder / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_bytes()), **config_changes}, indent=2) + "\n")
