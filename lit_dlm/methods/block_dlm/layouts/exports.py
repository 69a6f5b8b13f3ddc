"""A BlockDLM for other programs: in the SDAR layout, which SGLang and LMDeploy read, or for transformers alone."""

from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from transformers import PreTrainedConfig

from lit_dlm.errors import require
from lit_dlm.methods.block_dlm.attention import Attention, Bidirectional, CleanPrefix, NoisyPrefix
from lit_dlm.methods.block_dlm.decoding import DenoiserSettings
from lit_dlm.methods.block_dlm.samplers import BlockSampler, FixedCountSampler, ThresholdSampler
from lit_dlm.methods.exporting import Export

SERVERS_MASK_ID = 151669
#: The families that the modelling file is tested with, and how the names of their classes start.
FAMILIES = {"llama": "Llama", "ministral3": "Ministral3", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
#: The samplers that the modelling file has, and the setting of each.
RULES = {ThresholdSampler: "threshold", FixedCountSampler: "tokens_per_step"}
SAMPLER_SETTINGS = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "blocks_from_prompt_end", "whole_prompt")

# LMDeploy goes by the model type, which transformers does not know, so the folder has to bring a class for it.
# SGLang reads `rope_theta` as an attribute, and would take 10,000 without a word if there were none.
SDAR_CONFIG = '''\
"""For servers that read config.json through transformers. lit-dlm does not run this file."""

from transformers import Qwen3Config


class SDARConfig(Qwen3Config):
    model_type = "sdar"

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.rope_theta = kwargs.get("rope_theta")
'''

#: What turns the modelling file into that of the SDAR layout, in this order.
AS_SDAR = {
    '\n\nclass BlockDiffusionConfig(Qwen3Config):\n    model_type = "block_diffusion"\n': "",
    "Qwen3Config, ": "",
    "import CausalLMOutput\n": "import CausalLMOutput\n\nfrom .configuration_sdar import SDARConfig\n",
    "BlockDiffusionConfig": "SDARConfig",
    "BlockDiffusionLM": "SDARForCausalLM",
}

USAGE = """\
transformers runs the folder's `{file}`, which needs nothing else:

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("path/to/this/folder", trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder", trust_remote_code=True)
inputs = {inputs}
output = model.generate(**inputs)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```"""
CHAT_INPUTS = """tokenizer.apply_chat_template(
    [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_dict=True, return_tensors="pt"
)"""
TEXT_INPUTS = 'tokenizer("Hello", return_tensors="pt")'

SERVERS = """\
The layout is the one that SGLang and LMDeploy read, but no export has been tried in either. They need
`--trust-remote-code` for `configuration_sdar.py`, and must be told the block size, which is {block_size}."""


@dataclass(frozen=True)
class Exporter:
    config: PreTrainedConfig
    denoiser: DenoiserSettings
    attention: Attention
    sampler: BlockSampler
    has_chat_template: bool

    def sdar_obstacles(self) -> list[str]:
        """Each with what to do about it."""
        family, attention = self.config.model_type, type(self.attention)
        obstacles = {
            f"its layers are Qwen3's, and this is a {family} (convert a Qwen3 backbone)": family != "qwen3",
            "a mask predicts its own token there, and this model has token_shift (train without it)": (
                self.denoiser.token_shift
            ),
            f"its attention is causal between blocks, and this model's is {attention.__name__} "
            "(train with CleanPrefix)": attention not in (CleanPrefix, NoisyPrefix),  # which decode alike
            "its blocks start with the prompt, and this model has sampler.blocks_from_prompt_end (save it without)": (
                self.sampler.blocks_from_prompt_end
            ),
        }
        return [cause for cause, holds in obstacles.items() if holds]

    def sdar(self) -> Export:
        found = self.sdar_obstacles()
        way_out = "" if self._obstacles() else " As it is, it exports with --layout transformers."
        require(not found, f"The SDAR layout cannot express this model: {'; '.join(found)}.{way_out}")
        code, mask = _modelling_file(), self.denoiser.mask_token_id
        for old, new in AS_SDAR.items():
            code = code.replace(old, new)
        other_mask = (
            f"This model's mask id is {mask}. SGLang and LMDeploy assume {SERVERS_MASK_ID} whatever "
            "config.json says, and would decode it wrongly."
        )
        in_blocks = "SGLang and LMDeploy read a prompt in blocks, and this model has whole_prompt: their tokens differ."
        warnings = (other_mask,) * (mask != SERVERS_MASK_ID) + (in_blocks,) * self.sampler.whole_prompt
        return Export(
            summary="A masked block diffusion model in the SDAR layout: Qwen3's weight names, with an untied head.",
            usage=f"{self._usage('modeling_sdar.py')}\n\n{SERVERS.format(block_size=self._decoded_size)}",
            class_path="lit_dlm.BlockDLM",
            sampler=self.sampler,
            init_args={"block_size": self.denoiser.block_size, "mask_token_id": mask},
            config_changes={
                "architectures": ["SDARForCausalLM"],
                "model_type": "sdar",
                "auto_map": {
                    "AutoConfig": "configuration_sdar.SDARConfig",
                    "AutoModelForCausalLM": "modeling_sdar.SDARForCausalLM",
                },
                "tie_word_embeddings": False,
                "rope_theta": self.config.rope_parameters["rope_theta"],
                **self._settings(),
            },
            files={"configuration_sdar.py": SDAR_CONFIG, "modeling_sdar.py": code},
            warnings=self._warnings() + warnings,
        )

    def transformers(self) -> Export:
        found = self._obstacles()
        require(not found, f"This model cannot be exported: {'; '.join(found)}.")
        family, module = FAMILIES[self.config.model_type], "modeling_block_diffusion"
        attention = self.attention if type(self.attention) is NoisyPrefix else CleanPrefix()
        return Export(
            summary=f"A masked block diffusion model with the layers and weight names of {family}.",
            usage=self._usage(f"{module}.py"),
            class_path="lit_dlm.BlockDLM",
            sampler=self.sampler,
            init_args={
                **self.denoiser._asdict(),
                "attention": Bidirectional(self._canvas) if self._canvas else attention,
            },
            config_changes={
                "architectures": ["BlockDiffusionLM"],
                # Under its family's type, transformers would run it as a causal model unless it was trusted.
                "model_type": "block_diffusion",
                "auto_map": {
                    "AutoConfig": f"{module}.BlockDiffusionConfig",
                    "AutoModelForCausalLM": f"{module}.BlockDiffusionLM",
                },
                **self._settings(),
            },
            files={f"{module}.py": _modelling_file().replace("Qwen3", family)},
            warnings=self._warnings(),
        )

    @property
    def _decoded_size(self) -> int:
        return self.sampler.block_size or self.denoiser.block_size

    @property
    def _canvas(self) -> int | None:
        return self.attention.canvas if isinstance(self.attention, Bidirectional) else None

    def _obstacles(self) -> list[str]:
        """To any layout."""
        family, attention = self.config.model_type, type(self.attention)
        obstacles = {
            f"its backbone is a {family} (convert one of {', '.join(FAMILIES)})": family not in FAMILIES,
            f"its attention, {attention.__name__}, has a stepper of its own (train with CleanPrefix, NoisyPrefix or "
            "Bidirectional)": attention.stepper not in (Attention.stepper, Bidirectional.stepper),
        }
        return [cause for cause, holds in obstacles.items() if holds]

    def _settings(self) -> dict[str, Any]:
        """What the modelling file reads from config.json, and lit-dlm if the folder has lost its description."""
        names = filter(None, [*SAMPLER_SETTINGS, RULES.get(type(self.sampler))])
        own = {
            "family": self.config.model_type,
            "token_shift": self.denoiser.token_shift,
            "canvas": self._canvas,
            "sampler": {name: getattr(self.sampler, name) for name in names},
        }
        return {"mask_token_id": self.denoiser.mask_token_id, "block_size": self._decoded_size, "block_diffusion": own}

    def _usage(self, file: str) -> str:
        return USAGE.format(file=file, inputs=CHAT_INPUTS if self.has_chat_template else TEXT_INPUTS)

    def _warnings(self) -> tuple[str, ...]:
        own_rule = (
            f"Only lit-dlm has this model's sampler, {type(self.sampler).__name__}. In transformers, `generate` must "
            "be given a `threshold` or `tokens_per_step`, and may give other tokens."
        )
        return () if type(self.sampler) in RULES else (own_rule,)


def _modelling_file() -> str:
    return files(__package__).joinpath("modeling.py").read_text(encoding="utf-8")
