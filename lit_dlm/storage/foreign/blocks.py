"""The layouts of block diffusion models: a stock family's weights under another architecture's name."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from lit_dlm.backbone.families import TESTED_FAMILIES
from lit_dlm.errors import require
from lit_dlm.storage import transformer_files
from lit_dlm.storage.foreign.base import ForeignModel
from lit_dlm.storage.transformer_files import HEAD

log = logging.getLogger(__name__)

# The first two are transformers 4's, which transformers 5 still converts. Qwen2 reads `head_dim` if it is there.
UNDECLARED_KEYS = ("rope_theta", "rope_scaling", "head_dim", "quantization_config")
#: Where our own exports state their family and how they decode.
OWN_KEY = "block_diffusion"
PACKAGE = "lit_dlm.methods.block_dlm"
#: What `OWN_KEY` may hold, and the types of the values.
OWN_SETTINGS = {"family": (str,), "token_shift": (bool,), "canvas": (int, type(None)), "sampler": (dict,)}
SAMPLER_SETTINGS = {
    **dict.fromkeys(("max_new_tokens", "top_k", "tokens_per_step"), (int,)),
    **dict.fromkeys(("temperature", "top_p", "threshold"), (int, float)),
    **dict.fromkeys(("blocks_from_prompt_end", "whole_prompt"), (bool,)),
    "seed": (int, type(None)),
}


@dataclass(frozen=True)
class ForeignLayout:
    architecture: str
    # These hold where config.json is silent.
    mask_token_id: int | None = None
    block_size: int | None = None
    family: str | None = "qwen3"
    token_shift: bool = False
    sampler: Mapping[str, Any] = field(default_factory=dict)
    #: What config.json may call the block size.
    size_keys: tuple[str, ...] = ("block_size",)
    #: The first part of a weight's name, and what the family calls it.
    other_names: Mapping[str, str] = field(default_factory=dict)
    #: The variant that we know, by keys of config.json.
    variant: Mapping[str, str] = field(default_factory=dict)
    #: Whether clean tokens attend causally.
    is_causal: bool = False
    #: What its readers take where config.json is silent, and the family does not.
    defaults: Mapping[str, Any] = field(default_factory=dict)


LAYOUTS = (
    ForeignLayout("BlockDiffusionLM", family=None),
    ForeignLayout("SDARForCausalLM", mask_token_id=151669, block_size=4),
    ForeignLayout(
        "EfficientDLM",
        mask_token_id=151662,
        block_size=32,
        sampler={"whole_prompt": True},
        other_names={"encoder": "model", "diffusion_head": "lm_head"},
        variant={"dlm_paradigm": "bidirectional", "dlm_arch": "encoder", "dlm_type": "llada"},
    ),
    ForeignLayout(
        "Fast_dLLM_QwenForCausalLM",
        mask_token_id=151665,
        block_size=32,
        family="qwen2",
        token_shift=True,
        size_keys=("bd_size", "block_size"),
    ),
    ForeignLayout(
        "NemotronLabsDiffusionModel",
        mask_token_id=100,
        block_size=32,
        family="llama",
        other_names={"encoder": "model", "diffusion_head": "lm_head"},
        is_causal=True,
        defaults={"rope_theta": 1e6, "rms_norm_eps": 1e-5, "head_dim": 128, "max_position_embeddings": 262144},
    ),
)


def _layout_of(stated: Mapping[str, Any]) -> ForeignLayout | None:
    """By the architecture: the `model_type` may well be qwen3, which would pass for an autoregressive model."""
    return next((one for one in LAYOUTS if one.architecture in (stated.get("architectures") or ())), None)


class BlockModel(ForeignModel):
    @classmethod
    def matches(cls, stated: Mapping[str, Any]) -> bool:
        return _layout_of(stated) is not None

    @property
    def layout(self) -> ForeignLayout:
        layout = _layout_of(self.stated)
        assert layout is not None
        return layout

    @property
    def stated_block_size(self) -> Any:
        return next((self.stated[key] for key in self.layout.size_keys if self.stated.get(key) is not None), None)

    def method(self) -> dict[str, Any]:
        init_args: dict[str, Any] = {}
        for key, stated in {
            "mask_token_id": self.stated.get("mask_token_id"),
            "block_size": self.stated_block_size,
        }.items():
            value = getattr(self.layout, key) if stated is None else stated
            require(type(value) is int, f"{self.name} has {key} {value!r} in its config.json, which is no integer.")
            init_args[key] = value
        own = self.own_settings()
        if own.get("token_shift", self.layout.token_shift):
            init_args["token_shift"] = True
        if self.layout.is_causal:
            init_args["attention"] = {"class_path": f"{PACKAGE}.CausalPrefix", "init_args": {"random_offset": True}}
        if own.get("canvas") is not None:
            init_args["attention"] = {"class_path": f"{PACKAGE}.Bidirectional", "init_args": {"canvas": own["canvas"]}}
        if sampler := self._checked(own.get("sampler", dict(self.layout.sampler)), SAMPLER_SETTINGS):
            rules = sampler.keys() & {"threshold", "tokens_per_step"}
            require(len(rules) < 2, f"{self.name} has both a threshold and tokens_per_step in its config.json.")
            rule = "FixedCountSampler" if "tokens_per_step" in rules else "ThresholdSampler"
            init_args["sampler"] = {"class_path": f"{PACKAGE}.{rule}", "init_args": sampler}
        return {"class_path": "lit_dlm.BlockDLM", "init_args": init_args}

    def own_settings(self) -> dict[str, Any]:
        return self._checked(self.stated.get(OWN_KEY, {}), OWN_SETTINGS)

    def warn_of_assumptions(self) -> None:
        for key, known in self.layout.variant.items():
            if self.stated.get(key) not in (None, known):
                log.warning(
                    f"{self.name} has {key} {self.stated[key]!r}, but is read as if that were {known!r}. It will "
                    "decode wrongly unless you give the token_shift, attention and sampler that it was trained for."
                )
        if self.stated_block_size is None:
            log.warning(
                f"{self.name} does not state its block size. It is {self.layout.block_size} by default for "
                f"{self.layout.architecture}: set block_size if this model was trained with another."
            )

    def config(self) -> PreTrainedConfig:
        family = self.layout.family or self.own_settings().get("family")
        if family == "llama" and self.layout.family:
            require(not self.stated.get("sliding_window"), f"{self.name} has a sliding_window, which its layout lacks.")
            # Llama's layers with this scaling of the queries are Ministral 3's.
            rope = self.stated.get("rope_parameters") or self.stated.get("rope_scaling") or {}
            family = family if rope.get("llama_4_scaling_beta") is None else "ministral3"
        require(
            family in TESTED_FAMILIES,
            f"{self.name} has {OWN_KEY}.family {family!r} in its config.json: it must be one of "
            f"{', '.join(TESTED_FAMILIES)}.",
        )
        cls = CONFIG_MAPPING[family]
        kept = {*(one.name for one in fields(cls)), *UNDECLARED_KEYS} - {"architectures"}
        return cls(**{key: value for key, value in {**self.layout.defaults, **self.stated}.items() if key in kept})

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

    def _checked(self, settings: Any, types: Mapping[str, tuple[type, ...]]) -> dict[str, Any]:
        require(isinstance(settings, dict), f"{self.name} has {OWN_KEY} {settings!r} in its config.json.")
        for key, value in settings.items():
            require(
                type(value) in types.get(key, ()),
                f"{self.name} has {key} {value!r} under {OWN_KEY} in its config.json, which lit-dlm cannot take.",
            )
        return settings
