"""A BlockDLM in the SDAR layout, which SGLang and LMDeploy read."""

from transformers import PreTrainedConfig

from lit_dlm.errors import require
from lit_dlm.methods.block_dlm.attention import Attention, CleanPrefix, NoisyPrefix
from lit_dlm.methods.block_dlm.samplers import BlockSampler
from lit_dlm.methods.exporting import Export

SERVERS_MASK_ID = 151669

# LMDeploy goes by the model type, which transformers does not know, so the folder has to bring a class for it.
# SGLang reads `rope_theta` as an attribute, and would take 10,000 without a word if there were none.
CONFIG_CLASS = '''\
"""For servers that read config.json through transformers. lit-dlm does not run this file."""

from transformers import Qwen3Config


class SDARConfig(Qwen3Config):
    model_type = "sdar"

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.rope_theta = kwargs.get("rope_theta")
'''

USAGE = """\
The layout is the one that SGLang and LMDeploy read, but no export has been tried in either. They need
`--trust-remote-code` for `configuration_sdar.py`, and must be told the block size, which is {block_size}.
transformers has no decoder for this model."""


def sdar_export(
    config: PreTrainedConfig,
    *,
    attention: Attention,
    token_shift: bool,
    block_size: int,
    mask_token_id: int,
    sampler: BlockSampler,
) -> Export:
    obstacles = {
        f"its layers are Qwen3's, and this is a {config.model_type}": config.model_type != "qwen3",
        "a mask predicts its own token there, and this model has token_shift": token_shift,
        f"its attention is causal between blocks, and this model's is {type(attention).__name__}": (
            type(attention) not in (CleanPrefix, NoisyPrefix)  # which decode alike
        ),
        "its blocks start with the prompt, and this model has sampler.blocks_from_prompt_end": (
            sampler.blocks_from_prompt_end
        ),
    }
    found = [cause for cause, holds in obstacles.items() if holds]
    require(not found, f"The SDAR layout cannot express this model: {'; '.join(found)}.")
    decoded_size = sampler.block_size or block_size
    other_mask = (
        f"This model's mask id is {mask_token_id}. SGLang and LMDeploy assume {SERVERS_MASK_ID} whatever "
        "config.json says, and would decode it wrongly."
    )
    return Export(
        summary="A masked block diffusion model in the SDAR layout: Qwen3's weight names, with an untied head.",
        usage=USAGE.format(block_size=decoded_size),
        class_path="lit_dlm.BlockDLM",
        sampler=sampler,
        init_args={"block_size": block_size, "mask_token_id": mask_token_id},
        config_changes={
            "architectures": ["SDARForCausalLM"],
            "model_type": "sdar",
            "auto_map": {"AutoConfig": "configuration_sdar.SDARConfig"},
            "tie_word_embeddings": False,
            "rope_theta": config.rope_parameters["rope_theta"],
            "mask_token_id": mask_token_id,
            "block_size": decoded_size,
        },
        files={"configuration_sdar.py": CONFIG_CLASS},
        warnings=() if mask_token_id == SERVERS_MASK_ID else (other_mask,),
    )
