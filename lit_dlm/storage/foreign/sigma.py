"""The layout of NVIDIA's Sigma models: Ministral 3 under `encoder.`, with the denoiser's weights beside it."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, Ministral3Config, PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from lit_dlm.errors import require
from lit_dlm.storage import transformer_files
from lit_dlm.storage.foreign.base import ForeignModel

ENCODER, AR_HEAD = "encoder.", "ar_head.weight"
ENDPOINTS, EACH_ENDPOINT = "gamma_bounds.endpoint_values", ("gamma_bounds.gamma_0", "gamma_bounds.gamma_1")
INCREMENTS = "noise_schedule.increment_values"
TANH_WEIGHTS = {"a": "noise_schedule.W1", "b": "noise_schedule.b1", "c": "noise_schedule.W2"}
FREQUENCIES = 32
#: With what holds where config.json is silent.
SWITCHES = {
    "replaid_selfcond": True,
    "replaid_clean_ar_embedding": True,
    "replaid_disable_output_prior": False,
    "replaid_disable_time_conditioning": False,
}
SAMPLERS = "lit_dlm.methods.sigma"


class SigmaModel(ForeignModel):
    @classmethod
    def matches(cls, stated: Mapping[str, Any]) -> bool:
        return stated.get("model_type") == "nemotron_labs_sigma"

    def method(self) -> dict[str, Any]:
        unknown = sorted(key for key in self.stated if key.startswith("replaid_") and key not in SWITCHES)
        require(
            not unknown,
            f"{self.name} has {', '.join(unknown)} in its config.json, which lit-dlm does not know. If the model "
            "computes the same without, take that out of a copy.",
        )
        require(
            self._switch("replaid_clean_ar_embedding"),
            f"{self.name} has replaid_clean_ar_embedding false, and lit-dlm reads clean tokens only through the "
            "backbone's own embeddings.",
        )
        steps = self._distilled_steps()
        sampler: dict[str, Any] = {"steps": 32, "guidance": 3.0, "score_temperature": 0.3}
        if steps:
            solver = {"class_path": f"{SAMPLERS}.Renoise", "init_args": {}}
            sampler = {"steps": steps, "solver": solver, "guidance": 1.0, "score_temperature": 1.0}
        init_args = {
            "block_size": self._count("block_size"),
            "latent_size": self._count("embed_dim"),
            "has_autoregressive_mode": self._has_ar_head(),
            "output_prior": not self._switch("replaid_disable_output_prior"),
            "time_conditioning": not self._switch("replaid_disable_time_conditioning"),
            "distilled_steps": steps,
            "sampler": {"class_path": f"{SAMPLERS}.DiffusionSampler", "init_args": sampler},
            **({} if self._switch("replaid_selfcond") else {"self_conditioning": 0.0}),
        }
        return {"class_path": "lit_dlm.SigmaContinuous", "init_args": init_args}

    def config(self) -> PreTrainedConfig:
        kept = {*(one.name for one in fields(Ministral3Config)), "quantization_config"} - {"architectures"}
        settings = {key: value for key, value in self.stated.items() if key in kept}
        # A causal model must have some head. The embeddings take no memory as one, and the method never uses it.
        own = {"tie_word_embeddings": not self._has_ar_head(), "rope_parameters": self._rope()}
        return Ministral3Config(**settings | own)

    def transformer(self, config_overrides: Mapping[str, Any]) -> PreTrainedModel:
        stored = transformer_files.stored_weights(self.location)
        require(
            (AR_HEAD in stored) == self._has_ar_head(),
            f"{self.name} {'has' if AR_HEAD in stored else 'lacks'} {AR_HEAD}, against its include_ar_head.",
        )
        self.method_weights()  # a fault in these is told before the backbone has been read
        weights = {f"model.{name.removeprefix(ENCODER)}": x for name, x in stored.items() if name.startswith(ENCODER)}
        if AR_HEAD in stored:
            weights[transformer_files.HEAD] = stored[AR_HEAD]
        model = transformer_files.load(self.name, self.config(), config_overrides, weights=weights)
        if cached_file(self.location, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False):
            model.generation_config = GenerationConfig.from_pretrained(self.location)
        return model

    def method_weights(self) -> dict[str, Tensor]:
        stored = transformer_files.stored_weights(self.location)
        left = {name: x for name, x in stored.items() if not name.startswith(ENCODER) and name != AR_HEAD}
        vocab, width, latent = (self._count(key) for key in ("vocab_size", "hidden_size", "embed_dim"))

        def input_projection(name: str, inputs: int, is_used: bool) -> Tensor:
            if is_used:
                return self._take(left, name, width, inputs)
            left.pop(name, None)  # It was never trained, and must not be heard if a later run switches it on.
            return torch.zeros(width, inputs)

        is_timed = not self._switch("replaid_disable_time_conditioning")
        from_level = input_projection("replaid_gamma_linear.weight", 2 * FREQUENCIES, is_timed)
        weights = {
            "geometry.embeddings": self._take(left, "replaid_embedding_matrix.matrix", vocab, latent),
            "geometry.schedule.endpoints": self._endpoints(left),
            **{f"geometry.schedule.{name}": weight for name, weight in self._schedule_shape(left).items()},
            "from_latent.weight": self._take(left, "replaid_input_linear.weight", width, latent),
            "from_estimate.weight": input_projection(
                "replaid_selfcond_linear.weight", latent, self._switch("replaid_selfcond")
            ),
            "from_level.weight": from_level * math.sqrt(FREQUENCIES),  # our features of γ have unit length
            "head.weight": self._take(left, "diffusion_head.weight", vocab, width),
        }
        require(not left, f"{self.name} has {len(left)} unexpected weights, such as {', '.join(sorted(left)[:3])}.")
        return {f"denoiser.{name}": weight for name, weight in weights.items()}

    def _endpoints(self, left: dict[str, Tensor]) -> Tensor:
        if ENDPOINTS in left or left.keys().isdisjoint(EACH_ENDPOINT):
            endpoints = self._take(left, ENDPOINTS, 2)
        else:
            endpoints = torch.cat([self._take(left, name, 1) for name in EACH_ENDPOINT])
        require(
            endpoints.isfinite().all() and endpoints[0] < endpoints[1],
            f"{self.name} has gamma_bounds {endpoints.tolist()}, which must be finite and rise.",
        )
        return endpoints

    def _schedule_shape(self, left: dict[str, Tensor]) -> dict[str, Tensor]:
        """By the weights' names: a config may lack `schedule_parameterization`."""
        if INCREMENTS not in left and not left.keys().isdisjoint(TANH_WEIGHTS.values()):
            return {ours: self._take(left, theirs, -1) for ours, theirs in TANH_WEIGHTS.items()}
        increments, kind = self._take(left, INCREMENTS, -1), self.stated.get("schedule_parameterization")
        require(
            kind in (None, "projected_bernstein") or "bernstein" not in str(kind),
            f"{self.name} has schedule_parameterization {kind!r}, and lit-dlm knows only projected_bernstein.",
        )
        require(
            (increments >= 0).all() and 0 < increments.sum() < math.inf,
            f"{self.name} has {INCREMENTS} that are negative, not finite or all 0, so its schedule does not rise.",
        )
        # Only their shares count. At a mean of 1, the geometry's learning rate is a small step.
        return {"increments": increments / increments.mean()}

    def _take(self, left: dict[str, Tensor], name: str, *shape: int) -> Tensor:
        """In fp32. A vector may be stored with any axes, and -1 stands for any length."""
        require(name in left, f"{self.name} lacks the weight {name}.")
        stored = left.pop(name)
        weight = stored.flatten() if len(shape) == 1 else stored
        require(
            shape in ((-1,), weight.shape),
            f"{self.name} has {name} of shape {list(stored.shape)}, where its config.json needs {list(shape)}.",
        )
        return weight.float()

    def _rope(self) -> dict[str, Any]:
        """These models go by the ratio of the two lengths, and not by the `factor` that they state."""
        stated = self.stated.get("rope_parameters") or self.stated.get("rope_scaling") or {}
        require(isinstance(stated, dict), f"{self.name} has RoPE settings {stated!r}, which are no mapping.")
        kind = stated.get("rope_type", stated.get("type", "yarn"))
        require(kind == "yarn", f"{self.name} has the rope_type {kind!r}, and this layout is known only with yarn.")
        theta = {"rope_theta": self.stated["rope_theta"]} if self.stated.get("rope_theta") else {}
        defaults = {"rope_theta": 1e6, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}
        given = {key: value for key, value in stated.items() if value is not None}
        rope = {"rope_type": kind, "attention_factor": 1.0, **defaults, **theta, **given}
        first_length = self._count("original_max_position_embeddings", rope)
        return {**rope, "factor": self._count("max_position_embeddings") / first_length}

    def _has_ar_head(self) -> bool:
        if self.stated.get("include_ar_head") is None:
            return AR_HEAD in transformer_files.stored_dtypes(self.location)
        return self._switch("include_ar_head")

    def _distilled_steps(self) -> int:
        family = self.stated.get("native_family")
        if family is None and self.stated.get("native_nfe") is None:
            return 0
        require(
            family == "phased_dmd",
            f"{self.name} has native_family {family!r}, and lit-dlm has a solver only for phased_dmd.",
        )
        return self._count("native_nfe")

    def _switch(self, key: str) -> bool:
        value = SWITCHES[key] if self.stated.get(key) is None else self.stated[key]
        require(type(value) is bool, f"{self.name} has {key} {value!r} in its config.json, not true or false.")
        return value

    def _count(self, key: str, among: Mapping[str, Any] | None = None) -> int:
        value: Any = (among or self.stated).get(key)
        require(
            type(value) is int and value >= 1,
            f"{self.name} needs a positive integer as {key} in its config.json, and has {value!r}.",
        )
        return value
