"""Low-rank adapters, through peft."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_dlm.errors import require


@dataclass(frozen=True)
class LoRA:
    """Low-rank adapters on every attention and MLP projection: W + (alpha / rank) B A.

    Args:
        rank: The rank of each adapter.
        alpha: The scale's numerator. By default the rank, for a scale of 1.
        adapters_only: Freeze the embeddings, norms and head too, so that `export --layout peft` is small.
    """

    rank: int = 64
    alpha: float | None = None
    adapters_only: bool = field(default=False, metadata={"saved_if_changed": True})  # storage's SAVED_IF_CHANGED

    def __post_init__(self) -> None:
        require(self.rank >= 1, f"lora.rank must be at least 1, not {self.rank}.")
        require(self.alpha is None or self.alpha > 0, f"lora.alpha must be positive, not {self.alpha}.")

    @property
    def scale(self) -> float:
        return 1.0 if self.alpha is None else self.alpha / self.rank


def add_adapters(transformer: PreTrainedModel, lora: LoRA) -> None:
    """Freeze the projections and adapt them. Unless `adapters_only`, all else goes on training in full."""
    import peft  # Slow to import, and most runs do without.

    head = transformer.get_output_embeddings()
    projections = [
        name for name, module in transformer.named_modules() if isinstance(module, nn.Linear) and module is not head
    ]
    require(projections, f"LoRA found no linear layers in this {transformer.config.model_type} model.")
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.scale * lora.rank, target_modules=projections)
    peft.inject_adapter_in_model(config, transformer)
    for name, parameter in transformer.named_parameters():
        parameter.requires_grad_(".lora_" in name if lora.adapters_only else ".base_layer." not in name)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """The model as it was before its adapters were trained."""
    # peft's own switch also changes requires_grad, which compiled code may not do.
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def merge_adapters(state: Mapping[str, Tensor], scale: float) -> dict[str, Tensor]:
    """The state dict of the plain model that computes the same as an adapted one."""
    merged = {}
    for name, tensor in state.items():
        if name.endswith(".base_layer.weight"):
            down, up = (state[name.replace("base_layer", f"lora_{half}.default")] for half in "AB")
            tensor = tensor + scale * (up @ down)
        if ".lora_" not in name:
            merged[name.replace(".base_layer.", ".")] = tensor
    return merged
