"""A BlockDLM with `CausalPrefix` in the layout of Nemotron-Labs-Diffusion, which vLLM and SGLang read."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from lit_dlm.backbone.model import Backbone
from lit_dlm.engine.sampler import Sampler
from lit_dlm.errors import require
from lit_dlm.methods.block_dlm.attention import Attention, CausalPrefix
from lit_dlm.methods.block_dlm.decoding import DenoiserSettings
from lit_dlm.methods.block_dlm.samplers import ThresholdSampler
from lit_dlm.methods.exporting import Export

FAMILIES = ("llama", "ministral3", "mistral")
#: The first part of a weight's name, and what the layout calls it.
NAMES = {"model": "encoder", "lm_head": "diffusion_head"}

USAGE = """\
vLLM and SGLang have this architecture, and transformers does not. No export has been tried in either server. Both fill
in blocks of {block_size} by a threshold, and neither verifies them. SGLang takes a block's first token from the causal
pass, so its tokens may differ from lit-dlm's."""
COMMANDS = """\
# vLLM, by blocks
vllm serve {folder}
# vLLM, one token at a time
vllm serve {folder} --hf-overrides '{{"ar_mode": true}}'
# SGLang, by blocks
python -m sglang.launch_server --model-path {folder} --dllm-algorithm NemotronFastDiffuser"""


@dataclass(frozen=True)
class NemotronExporter:
    backbone: Backbone
    denoiser: DenoiserSettings
    attention: Attention
    sampler: Sampler
    stop_token_ids: Sequence[int]
    has_adapters: bool

    def obstacles(self) -> list[str]:
        """Each with what to do about it."""
        config, attention = self.backbone.transformer.config, type(self.attention)
        family, has_window = config.model_type, bool(getattr(config, "sliding_window", None))
        obstacles = {
            f"its layers are Llama's, and this is a {family} (convert one of {', '.join(FAMILIES)})": (
                family not in FAMILIES
            ),
            f"its clean tokens attend causally, and this model's attention is {attention.__name__} "
            "(train with CausalPrefix)": attention.stepper is not CausalPrefix.stepper,
            "a mask predicts its own token there, and this model has token_shift (train without it)": (
                self.denoiser.token_shift
            ),
            "it has no adapters for drafting (train without draft_rank)": self.has_adapters,
            "it has no sliding window (set sliding_window to null in config_overrides)": (
                has_window and family != "llama"
            ),
            "SGLang would drop the biases of its MLPs (convert a model without)": getattr(config, "mlp_bias", False),
            "its blocks have at least 2 tokens (raise block_size)": self._block_size < 2,
        }
        return [cause for cause, holds in obstacles.items() if holds]

    def export(self) -> Export:
        found = self.obstacles()
        require(not found, f"The Nemotron layout cannot express this model: {'; '.join(found)}.")
        own_rule = (
            f"Only lit-dlm has this model's sampler, {type(self.sampler).__name__}. By blocks, the servers accept "
            "tokens by a threshold of 0.9, and may give others."
        )
        slides = "The servers' blocks do not slide, as with sampler.sliding, so they may give other tokens."
        warnings = (own_rule,) * (type(self.sampler) is not ThresholdSampler)
        attention = CausalPrefix(**{one.name: getattr(self.attention, one.name) for one in fields(CausalPrefix)})
        return Export(
            summary="An autoregressive model that also fills in blocks, in the layout of Nemotron-Labs-Diffusion.",
            usage=USAGE.format(block_size=self._block_size),
            class_path="lit_dlm.BlockDLM",
            sampler=self.sampler,
            init_args={**self.denoiser._asdict(), "attention": attention},
            warnings=warnings + (slides,) * getattr(self.sampler, "sliding", False),
            write=self._write,
            commands=lambda folder: COMMANDS.format(folder=shlex.quote(folder)),
        )

    @property
    def _block_size(self) -> int:
        return getattr(self.sampler, "block_size", None) or self.denoiser.block_size

    def _write(self, folder: Path, dtype: torch.dtype) -> None:
        weights = {}
        for name, weight in self.backbone.plain_weights().items():
            first, _, rest = name.partition(".")
            weights[f"{NAMES[first]}.{rest}"] = weight.to(dtype, copy=first == "lm_head").contiguous()  # it may be tied
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        for name, settings in (("config", self._config(dtype)), ("generation_config", self._generation())):
            (folder / f"{name}.json").write_text(json.dumps(settings, indent=2) + "\n")

    def _config(self, dtype: torch.dtype) -> dict[str, Any]:
        config = self.backbone.transformer.config
        stated = {key: value for key, value in config.to_dict().items() if not key.startswith(("_", "auto_map"))}
        return stated | {
            "architectures": ["NemotronLabsDiffusionModel"],
            "model_type": "nemotron_labs_diffusion",
            "dtype": str(dtype).removeprefix("torch."),
            "head_dim": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            "sliding_window": None,
            "tie_word_embeddings": False,
            "eos_token_id": list(self.stop_token_ids) or None,
            "mask_token_id": self.denoiser.mask_token_id,
            "block_size": self._block_size,
        }

    def _generation(self) -> dict[str, Any]:
        sampler = self.sampler
        settings: dict[str, Any] = {
            "max_new_tokens": sampler.max_new_tokens,
            "eos_token_id": list(self.stop_token_ids) or None,
            "do_sample": bool(sampler.temperature),
        }
        if sampler.temperature:
            settings |= {"temperature": float(sampler.temperature), "top_k": sampler.top_k, "top_p": sampler.top_p}
        if isinstance(sampler, ThresholdSampler):
            settings["diffusion_confidence_threshold"] = sampler.threshold
        return settings
