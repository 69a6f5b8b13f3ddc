"""The sizes of a transformer, read from a copy that has no weights."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig


def count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


@dataclass(frozen=True)
class Layer:
    """A pre-norm layer with attention and a gated MLP."""

    width: int
    queries: int  # heads × head size
    keys: int  # likewise, for the key heads
    intermediate: int
    normalises_heads: bool

    @property
    def matmul_outputs(self) -> int:
        return self.queries + 2 * self.keys + 2 * self.width + 2 * self.intermediate

    def saved_bytes(self, compute: int, residual: int, *, adapted: bool = False) -> int:
        """What a row leaves for the backward pass, from the bytes of a number in products and between layers."""
        heads = self.queries + self.keys
        # A norm works in fp32, and keeps its normalised input for its weight's gradient.
        norms = 2 * self.width * (4 + residual) + self.normalises_heads * heads * (4 + compute)
        # Under autocast each of the five projections that follow a norm keeps a cast copy of its own.
        inputs = self.width * compute * (5 if compute < 4 and (residual == 4 or adapted) else 2)
        return norms + inputs + compute * (2 * heads + 4 * self.intermediate)

    def passing_bytes(self, compute: int, residual: int) -> int:
        """The most that a row holds at once on its way through, apart from what it saves."""
        attention = (self.queries + self.keys) * (3 * residual + 2 * compute)
        return 4 * self.width * residual + max(attention, 3 * self.intermediate * compute)


@dataclass(frozen=True)
class Architecture:
    config: PreTrainedConfig
    layer: Layer
    depth: int
    vocab_size: int
    parameters: int
    layer_parameters: int  # in one layer, as are the next two
    projections: int  # the numbers in its matrices
    projection_sides: int  # their inputs and outputs, which is what a unit of LoRA's rank adds

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Architecture":
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager")
        stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
        layers = max(stacks, key=lambda stack: count(stack.parameters()))
        matrices = [weight for weight in layers[-1].parameters() if weight.ndim > 1]
        width, heads = config.hidden_size, config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or width // heads
        return cls(
            config=config,
            layer=Layer(
                width=width,
                queries=heads * head_size,
                keys=(getattr(config, "num_key_value_heads", None) or heads) * head_size,
                intermediate=getattr(config, "intermediate_size", None) or 4 * width,
                normalises_heads=any(name.endswith("q_norm") for name, _ in layers[-1].named_modules()),
            ),
            depth=len(layers),
            vocab_size=model.get_input_embeddings().num_embeddings,
            parameters=count(model.parameters()),
            layer_parameters=count(layers[-1].parameters()),
            projections=count(matrices),
            projection_sides=sum(sum(weight.shape[-2:]) for weight in matrices),
        )

    @property
    def width(self) -> int:
        return self.layer.width
