"""The layouts in which others release drafters: z-lab's for DFlash and DSpark, speculators', and DLite's."""

import pickle
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

from lit_dlm.errors import UserError, require
from lit_dlm.storage import transformer_files
from lit_dlm.storage.foreign.base import ANY_BACKBONE, ForeignModel

KINDS = {
    "DFlashDraftModel": "dflash",
    "Qwen3DSparkModel": "dspark",
    "DSparkDraftModel": "dspark",
    "DLiteDraftModel": "dlite",
    "DFlash2DraftModel": "dflash2",
    "LlamaForCausalLMEagle3": "eagle3",
    "Eagle3LlamaForCausalLM": "eagle3",
}
ANCHOR_POSITIONS = {"dlite_v1": 0, "dlite_v2": 1}
LAYER_SIZES = ("num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size", "rms_norm_eps")
#: What changes the computation, with the one value that a `DLiteDrafter` has.
FIXED = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "attention_sink_bias", "use_gemma_norm", "use_hc"), False),
    **dict.fromkeys(("final_logit_softcapping", "conv_kernel_size", "selector_rank", "projector_type"), False),
    **dict.fromkeys(("logit_scale", "output_multiplier", "attention_value_scale", "input_embedding_scale"), 1),
    **dict.fromkeys(("use_aux_hidden_state", "is_neox_style", "rope_is_neox_style"), True),
    "hidden_act": "silu",
    "markov_head_type": "vanilla",
    "sequential_head": "rnn",
    "model_role": "student",
}


class Drafter(ForeignModel):
    """Its weights keep their names, under `foreign.`: only with the target can the method convert them."""

    refers_to = ANY_BACKBONE

    @classmethod
    def matches(cls, stated: Mapping[str, Any]) -> bool:
        return "speculators_model_type" in stated or any(name in (stated.get("architectures") or ()) for name in KINDS)

    def config(self) -> NoReturn:
        raise UserError(f"{self.name} holds no language model of its own: name its target.")

    def transformer(self, config_overrides: Mapping[str, Any]) -> NoReturn:
        self.config()

    def method(self) -> dict[str, Any]:
        stated = self._flat
        require(
            self._kind in ("dflash", "dspark", "dlite"),
            f"{self.name} is a drafter of the kind {self._kind}: only DFlash, DSpark and DLite load.",
        )
        for key, value in FIXED.items():
            require(stated.get(key, value) == value, f"{self.name} has {key} {stated.get(key)!r}, which we cannot run.")
        layers, taps = self._layers, self._taps()
        anchor_predicts = stated.get("sample_from_anchor", self._kind == "dspark")
        init_args = {
            "target": ((stated.get("speculators_config") or {}).get("verifier") or {}).get("name_or_path") or "",
            "draft_length": self._integer("block_size") - (not anchor_predicts),
            "feature_count": len(taps),
            "target_layers": taps,
            "layers": layers.num_hidden_layers,
            "normalise_inputs": False,
            "mask_token_id": self._integer("mask_token_id"),
            "anchor_predicts": anchor_predicts,
            "vocabulary_size": stated.get("draft_vocab_size"),
        }
        own = self._dlite() if self._kind == "dlite" else self._dflash()
        return {"class_path": "lit_dlm.DLiteDrafter", "init_args": init_args | own}

    def method_weights(self) -> dict[str, Tensor]:
        stored = transformer_files.stored_weights(self.location)
        weights = {name.removeprefix("model."): weight for name, weight in stored.items()}
        require(len(weights) == len(stored), f"{self.name} holds a weight under two names, and only one can be used.")
        if file := cached_file(self.location, "mask_embedding.pt", _raise_exceptions_for_missing_entries=False):
            try:
                weights["mask_embedding"] = torch.load(file, "cpu", weights_only=True)["embedding"]
            except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError) as error:
                raise UserError(f"{file} is damaged: it should hold a tensor under `embedding`.") from error
        depth = self._integer("num_target_layers") if "num_target_layers" in self._flat else 0
        weights["target_shape"] = torch.tensor([self._layers.hidden_size, self._layers.vocab_size, depth])
        if "speculators_model_type" in self.stated:
            weights["last_tap_before_norm"] = torch.tensor(max(self._taps()))
        return {f"foreign.{name}": weight for name, weight in weights.items()}

    @cached_property
    def _flat(self) -> dict[str, Any]:
        """The layouts put the same keys at different depths. As in the engines, an inner one wins."""
        inner = [self.stated.get(key) or {} for key in ("dflash_config", "dlite_config")]
        parts = [self.stated.get("transformer_layer_config") or {}, self.stated, *inner]
        require(all(isinstance(part, Mapping) for part in parts), f"{self.name} has a damaged config.json.")
        return {key: value for part in parts for key, value in part.items() if value is not None}

    @property
    def _kind(self) -> str:
        stated = self.stated.get("speculators_model_type")
        return stated or next(kind for name, kind in KINDS.items() if name in self.stated["architectures"])

    @cached_property
    def _layers(self) -> PreTrainedConfig:
        """With the defaults of its family, and RoPE in one form."""
        stated = dict(self.stated.get("transformer_layer_config") or self.stated)
        family = stated.pop("model_type", "qwen3")
        require(family in ("qwen3", "llama"), f"{self.name} has the layers of a {family}, and we have only Qwen3's.")
        layers = AutoConfig.for_model(family, **stated)
        require(
            self._flat.get("target_hidden_size", layers.hidden_size) == layers.hidden_size,
            f"{self.name} has a target_hidden_size other than its own, which we cannot run.",
        )
        return layers

    def _integer(self, key: str) -> int:
        value = self._flat.get(key)
        require(type(value) is int, f"{self.name} has {key} {value!r} in its config.json, which is no integer.")
        return self._flat[key]

    def _taps(self) -> list[int]:
        """As layers' outputs. Some layouts count their inputs."""
        offsets = {"aux_hidden_state_layer_ids": 1, "eagle_aux_hidden_state_layer_ids": 1, "target_layer_ids": 0}
        key = next((key for key in offsets if key in self._flat), "target_layer_ids")
        ids = self._flat.get(key)
        require(
            isinstance(ids, list) and ids and all(type(one) is int and one >= offsets[key] for one in ids),
            f"{self.name} has {key} {ids!r} in its config.json, which is no list of layers from {offsets[key]}.",
        )
        return [one - offsets[key] for one in self._flat[key]]

    def _dlite(self) -> dict[str, Any]:
        version = self._flat.get("architecture_version", "dlite_v2")
        require(version in ANCHOR_POSITIONS, f"{self.name} has architecture_version {version!r}, which we cannot run.")
        return {
            "anchor_position": ANCHOR_POSITIONS[version],
            "layer_config": self._layer_config(),
            "head": _setting("SequentialHead", rank=self._integer("sequential_rank")),
            "recipe": _setting("SingleStage", loss="stable"),
        }

    def _dflash(self) -> dict[str, Any]:
        stated, every = self._flat, list(range(self._layers.num_hidden_layers))
        kinds = getattr(self._layers, "layer_types", None) or ()
        marked = [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]
        sliding = marked or every * bool(stated.get("use_swa"))
        window = self._integer("swa_window_size" if "swa_window_size" in stated else "sliding_window") if sliding else 0
        is_causal = stated.get("is_causal", stated.get("causal"))
        by_default = [] if stated.get("sliding_window_non_causal") else marked
        causal = by_default if is_causal is None else every * bool(is_causal)
        mixed = {"sliding_window": window, "sliding_layers": sliding} if 0 < len(sliding) < len(every) else {}
        return {
            "composition": "none",
            "history": window if sliding == every else "all",
            "layer_config": self._layer_config(causal_layers=causal, **mixed),
            "head": self._markov_head() if self._kind == "dspark" else _setting("ParallelHead"),
            "recipe": _setting("SingleStage", loss="dspark" if self._kind == "dspark" else "ce"),
        }

    def _markov_head(self) -> dict[str, Any]:
        """The engines differ on the confidence head's defaults, so its weights tell."""
        rank = self._integer("markov_rank")
        if not rank:
            return _setting("ParallelHead")
        found = self.method_weights().get("foreign.confidence_head.proj.weight")
        if found is None:
            return _setting("MarkovHead", rank=rank)
        reads = "hidden" if found.numel() == self._layers.hidden_size else "hidden_and_token"
        return _setting("MarkovHead", rank=rank, confidence=reads)

    def _layer_config(self, **reach: Any) -> dict[str, Any]:
        # On text, all of M-RoPE's axes have the same position.
        same = ("type", "mrope_section", "mrope_interleaved")
        rope = {
            key: value
            for key, value in self._layers.rope_parameters.items()
            if key not in same and (key, value) != ("partial_rotary_factor", 1)
        }
        sizes = {key: getattr(self._layers, key) for key in LAYER_SIZES}
        return _setting("LayerConfig", **sizes, rope_parameters=rope, **reach)


def _setting(name: str, **init_args: Any) -> dict[str, Any]:
    return {"class_path": f"lit_dlm.methods.dlite.{name}", "init_args": init_args}
