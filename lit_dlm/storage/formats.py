"""Writing the portable `model/` folder, and the part of a checkpoint that stands in for one."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lit_dlm.backbone.lora import merge_adapters
from lit_dlm.backbone.model import Backbone
from lit_dlm.errors import require
from lit_dlm.program import package_version
from lit_dlm.storage.atomic import replacing
from lit_dlm.storage.integrity import checksum, read_json
from lit_dlm.storage.older_readers import add_older_keys

FORMAT_VERSION = 1
# In a run folder
RECORD_FILE = "run.json"
CONFIG_FILE = "config.yaml"
LOG_FOLDER = "tensorboard"
MODEL_FOLDER = "model"
LAST_CHECKPOINT = "checkpoints/last.ckpt"
# In a model folder or checkpoint
DESCRIPTION_FILE = "lit_dlm.json"
METHOD_WEIGHTS_FILE = "method.safetensors"
NOTICE_FILE = "README.md"
CHECKPOINT_KEY = "lit_dlm"
BACKBONE_PREFIX = "backbone.transformer."


def save_model(
    folder: Path,
    *,
    method: Mapping[str, Any],
    step: int,
    backbone: Backbone,
    tokenizer: PreTrainedTokenizerBase,
    backbone_weights: Mapping[str, Tensor],
    method_weights: dict[str, Tensor],
    refers_to: str | None,
    notice: str | None = None,
) -> None:
    """A transformers folder with adapters merged, plus the method's settings and any weights of its own.

    A backbone that the model only refers to, by this fingerprint, is left out.
    """
    require(
        not folder.exists()
        or (folder.is_dir() and ((folder / DESCRIPTION_FILE).exists() or not any(folder.iterdir()))),
        f"{folder} exists and is not a saved model, so it will not be replaced: name another folder.",
    )
    with replacing(folder) as partial:
        if refers_to is None:
            weights = _in_fp32(merge_adapters(backbone_weights, backbone.lora_scale))
            backbone.transformer.save_pretrained(partial, state_dict=weights)
        partial.mkdir(exist_ok=True)
        if method_weights:
            save_file(method_weights, partial / METHOD_WEIGHTS_FILE)
        if notice:
            (partial / NOTICE_FILE).write_text(notice, encoding="utf-8")
        write_description(partial, tokenizer, method=method, step=step, refers_to=refers_to)


def checkpoint_entry(
    method: Mapping[str, Any], backbone: Backbone, tokenizer: PreTrainedTokenizerBase, refers_to: str | None
) -> dict[str, Any]:
    """All of a `model/` folder but the weights, as plain values, so that a checkpoint loads on its own."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        backbone.transformer.config.save_pretrained(folder)
        backbone.transformer.generation_config.save_pretrained(folder)
        write_description(folder, tokenizer, method=method, refers_to=refers_to)
        # Latin-1 maps bytes to characters one to one, and `weights_only` loading takes strings.
        files = {
            path.relative_to(folder).as_posix(): path.read_bytes().decode("latin-1")
            for path in folder.rglob("*")
            if path.is_file()
        }
    return {"files": files, "lora_scale": backbone.lora_scale}


def saved_step(folder: Path) -> int:
    """How many steps of its run a saved model has had, or 0."""
    file = folder / DESCRIPTION_FILE
    return read_json(file, ["method"]).get("step", 0) if file.is_file() else 0


def _in_fp32(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Tied weights stay one tensor."""
    widened = {address: x.float() for address, x in {x.data_ptr(): x for x in weights.values()}.items()}
    return {name: widened[x.data_ptr()] for name, x in weights.items()}


def write_description(folder: Path, tokenizer: PreTrainedTokenizerBase, **entries: Any) -> None:
    """With the tokenizer, into a folder that has its weights and config."""
    tokenizer.save_pretrained(folder)
    add_older_keys(folder)
    # Of the weights alone: the other files are text, which users edit.
    entries["checksums"] = {file.name: checksum(file) for file in sorted(folder.glob("*.safetensors"))}
    description = {"format_version": FORMAT_VERSION, "lit_dlm_version": package_version(), **entries}
    (folder / DESCRIPTION_FILE).write_text(json.dumps(description, indent=2) + "\n")
