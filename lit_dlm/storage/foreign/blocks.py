"""The layouts in which others release block diffusion models: Qwen3 weights under another architecture's name."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel, Qwen3Config

from lit_dlm.errors import require
from lit_dlm.storage import transformer_files
from lit_dlm.storage.foreign.base import ForeignModel
from lit_dlm.storage.transformer_files import HEAD

log = logging.getLogger(__name__)

# transformers 4 wrote these, and transformers 5 still converts them.
OLDER_KEYS = ("rope_theta", "rope_scaling")


@dataclass(frozen=True)
class ForeignLayout:
    architecture: str
    # These two hold where config.json is silent.
    mask_token_id: int
    block_size: int
    #: The first part of a weight's name, and what Qwen3 calls it.
    other_names: Mapping[str, str] = field(default_factory=dict)


SDAR = ForeignLayout("SDARForCausalLM", mask_token_id=151669, block_size=4)
EFFICIENT_DLM = ForeignLayout(
    "EfficientDLM", mask_token_id=151662, block_size=32, other_names={"encoder": "model", "diffusion_head": "lm_head"}
)


def _layout_of(stated: Mapping[str, Any]) -> ForeignLayout | None:
    """By the architecture: the `model_type` may well be qwen3, which would pass for an autoregressive model."""
    return next((one for one in (SDAR, EFFICIENT_DLM) if one.architecture in (stated.get("architectures") or ())), None)


class BlockModel(ForeignModel):
    @classmethod
    def matches(cls, stated: Mapping[str, Any]) -> bool:
        return _layout_of(stated) is not None

    @property
    def layout(self) -> ForeignLayout:
        layout = _layout_of(self.stated)
        assert layout is not None
        return layout

    def method(self) -> dict[str, Any]:
        init_args = {}
        for key in ("mask_token_id", "block_size"):
            value = getattr(self.layout, key) if self.stated.get(key) is None else self.stated[key]
            require(type(value) is int, f"{self.name} has {key} {value!r} in its config.json, which is no integer.")
            init_args[key] = value
        return {"class_path": "lit_dlm.BlockDLM", "init_args": init_args}

    def warn_of_assumptions(self) -> None:
        if self.stated.get("block_size") is None:
            log.warning(
                f"{self.name} does not state its block size. It is {self.layout.block_size} by default for "
                f"{self.layout.architecture}: set block_size if this model was trained with another."
            )

    def config(self) -> PreTrainedConfig:
        kept = {*(one.name for one in fields(Qwen3Config)), *OLDER_KEYS, "quantization_config"} - {"architectures"}
        return Qwen3Config(**{key: value for key, value in self.stated.items() if key in kept})

    def transformer(self, config_overrides: Mapping[str, Any]) -> PreTrainedModel:
        self.warn_of_assumptions()
        config = self.config()
        # The config may still be that of the tied model which training started from.
        if self.has_head(transformer_files.stored_dtypes(self.location)):
            config.tie_word_embeddings = False
        return transformer_files.load(
            self.name, config, config_overrides, location=self.location, key_mapping=self.key_mapping()
        )

    def has_head(self, weight_names: Collection[str]) -> bool:
        parts = [name.partition(".") for name in weight_names]
        renamed = {f"{self.layout.other_names.get(first, first)}.{rest}" for first, _, rest in parts}
        require(len(renamed) == len(parts), f"{self.name} holds a weight under two names, and only one can be used.")
        return HEAD in renamed

    def key_mapping(self) -> dict[str, str]:
        return {rf"^{theirs}\.": f"{ours}." for theirs, ours in self.layout.other_names.items()}
