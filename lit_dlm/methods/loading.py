"""`lit_dlm.load`."""

from pathlib import Path
from typing import Any

import torch

from lit_dlm.backbone.decoders.cpu import compact_for_decoding
from lit_dlm.methods.base import Method
from lit_dlm.methods.restoring import build, stored_config
from lit_dlm.storage.settings import import_class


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
            and one in another program's layout as the method that it is.
        device: By default CUDA if there is one, otherwise the CPU.
        dtype: Of the backbone. By default bf16 on a GPU that has it, otherwise fp32.
        trust_classes: Allow the model to import classes from outside lit_dlm.
        settings: Arguments of the method, in place of the saved ones.
    """
    config = stored_config(name)
    method: type[Method] = import_class(config["class_path"], trust_classes=trust_classes)
    model = build(method, config["init_args"], settings, trust_classes=trust_classes)
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    model.backbone.cast_weights(dtype or (torch.bfloat16 if is_fast_in_bf16(device.type) else torch.float32))
    compact_for_decoding(model.to(device).backbone.transformer)
    return model.eval()


def is_fast_in_bf16(device_type: str) -> bool:
    return device_type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
