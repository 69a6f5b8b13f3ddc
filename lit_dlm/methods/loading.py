"""`lit_dlm.load`."""

from pathlib import Path
from typing import Any

import torch

from lit_dlm.backbone.decoders.cpu import compact_for_decoding
from lit_dlm.errors import require
from lit_dlm.methods.base import Method
from lit_dlm.methods.exporting import PLAIN_MODEL
from lit_dlm.storage.settings import from_json, import_class
from lit_dlm.storage.sources import open_source


def load(
    name: str | Path,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    trust_classes: bool = False,
    **settings: Any,
) -> Method:
    """A model that is ready to generate, of the method that it was saved with.

    Args:
        name: A run folder, a model folder, a checkpoint or a Hub name. A plain model loads as `Autoregressive`,
            and one in the Efficient-DLM or SDAR layout as `BlockDLM`.
        device: By default CUDA if there is one, otherwise the CPU.
        dtype: Of the backbone. By default bf16 on a GPU that has it, otherwise fp32.
        trust_classes: Allow the model to import classes from outside lit_dlm.
        settings: Arguments of the method, in place of the saved ones.
    """
    config = stored_config(name)
    method: type[Method] = import_class(config["class_path"], trust_classes=trust_classes)
    for key in settings:
        require(
            key in method.setting_names(),
            f"{method.__name__} has no setting {key!r}. Decoding settings go to `generate`.",
        )
    saved = {key: value for key, value in config["init_args"].items() if key not in settings}
    model = method(**from_json(saved, trust_classes=trust_classes), **settings)
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    model.backbone.cast_weights(dtype or (torch.bfloat16 if is_fast_in_bf16(device.type) else torch.float32))
    compact_for_decoding(model.to(device).backbone.transformer)
    return model.eval()


def stored_config(name: str | Path) -> dict[str, Any]:
    """The `model` section of a config that opens this model."""
    source = open_source(name)
    method = source.method or {"class_path": PLAIN_MODEL, "init_args": {}}
    # The overrides are in the saved config, and the adapters in the saved weights.
    spent = {key: None for key in ("config_overrides", "lora") if key in method["init_args"] and not source.refers_to}
    return {**method, "init_args": {**method["init_args"], **spent, "backbone": str(name)}}


def is_fast_in_bf16(device_type: str) -> bool:
    return device_type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
