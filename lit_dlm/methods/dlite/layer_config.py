"""The settings of the draft layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from transformers import PreTrainedConfig

from lit_dlm.errors import require

DEFAULT_ROPE = {"rope_type": "default", "rope_theta": 1e6}
#: The kinds whose frequencies do not depend on the length.
FIXED_ROPE = ("default", "linear", "llama3", "yarn")
#: Qwen3's layers rotate whole heads along one axis, and scale no query.
NOT_IN_QWEN3 = ("partial_rotary_factor", "mrope_section", "mrope_interleaved", "llama_4_scaling_beta", "type")


@dataclass(frozen=True)
class LayerConfig:
    """The draft layers, which are Qwen3's. A size that is left out follows from the target's and the width.

    Args:
        num_attention_heads: Of queries.
        num_key_value_heads: Of keys and values.
        head_dim: Of each head.
        intermediate_size: Of the MLP.
        rms_norm_eps: Of every norm.
        rope_parameters: As in transformers, or `target` for the target's. By default θ is 1e6.
        sliding_window: The positions of history that the `sliding_layers` see.
        sliding_layers: The draft layers, from 0, that see only the `sliding_window`.
        causal_layers: Those in which a query does not see the later ones of its round.
    """

    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    intermediate_size: int | None = None
    rms_norm_eps: float = 1e-6
    rope_parameters: Literal["target"] | dict[str, Any] | None = None
    sliding_window: int | None = None
    sliding_layers: Sequence[int] = ()
    causal_layers: Sequence[int] = ()

    def __post_init__(self) -> None:
        sizes = ("num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size", "sliding_window")
        for name in (*sizes, "rms_norm_eps"):
            value = getattr(self, name)
            require(value is None or value > 0, f"layer_config.{name} must be positive, not {value}.")
        require(
            bool(self.sliding_window) == bool(self.sliding_layers),
            "layer_config.sliding_window and layer_config.sliding_layers go together: give both, or neither.",
        )
        if (rope := self.rope_parameters) not in (None, "target"):
            require(
                isinstance(rope, Mapping) and rope.get("rope_theta", 0) > 0,
                f"layer_config.rope_parameters must be target, or a mapping with a rope_theta, not {rope}.",
            )
            assert isinstance(rope, Mapping)
            require(
                rope.get("rope_type", "default") in FIXED_ROPE and not rope.keys() & NOT_IN_QWEN3,
                f"A draft layer cannot have the RoPE {rope}. Its rope_type is one of {', '.join(FIXED_ROPE)}, "
                f"and it has none of {', '.join(NOT_IN_QWEN3)}.",
            )

    def rope(self, target: PreTrainedConfig) -> dict[str, Any]:
        """Of the target's, as much as a Qwen3 layer can have."""
        if self.rope_parameters != "target":
            return {**DEFAULT_ROPE, **(self.rope_parameters or {})}
        rope = getattr(target, "rope_parameters", None) or {}
        rope = rope.get("full_attention", rope)
        require("rope_theta" in rope, f"A {target.model_type} has no RoPE: leave layer_config.rope_parameters out.")
        if rope.get("rope_type") not in FIXED_ROPE:
            return {**DEFAULT_ROPE, "rope_theta": rope["rope_theta"]}
        return {key: value for key, value in rope.items() if key not in NOT_IN_QWEN3}
