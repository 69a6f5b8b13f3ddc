"""Tiny random targets of other families than the tested ones. Most are beyond span attention."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from lit_dlm.data.word_problems import build_tokenizer
from tests.tiny import SIZES

COMMON = {**SIZES, "num_hidden_layers": 4, "vocab_size": 330, "pad_token_id": None, "bos_token_id": None}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
}
FAMILIES = {
    "qwen3_5_text": QWEN3_5,
    "qwen3_5": QWEN3_5,
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 4, "intermediate_size": 32},
    # Low enough to matter.
    "gemma2": {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 0.5, "sliding_window": 4},
    "granite": {"logits_scaling": 4.0},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},  # which it can serve
}


def save_target(folder, family, dtype=torch.float32):
    """Returns transformers' own model, in fp32, of the files that it wrote."""
    torch.manual_seed(0)
    settings = {**COMMON, **FAMILIES[family], "eos_token_id": build_tokenizer().eos_token_id}
    if family == "qwen3_5":
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
        config = transformers.Qwen3_5Config(text_config=settings, vision_config=vision)
        model = transformers.Qwen3_5ForConditionalGeneration(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    for name, weight in model.named_parameters():
        weight.data += 0.2 * torch.randn_like(weight) * (weight.ndim == 1)
        if name.endswith("A_log"):  # a slow decay, so that a leaked state would show. Qwen stores these in fp32
            weight.data -= 5
        else:
            weight.data = weight.data.to(dtype)
    model.save_pretrained(folder)
    build_tokenizer().save_pretrained(folder)
    return type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
