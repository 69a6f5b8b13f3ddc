"""Tiny files in the layout of NVIDIA's Sigma, and its computation on their weights, with nothing of lit-dlm's."""

import json
import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from lit_dlm.data.word_problems import build_tokenizer

V, H, D, BLOCK, HEAD_DIM = 400, 32, 16, 4, 8
ENDPOINTS = (-2.5, 5.0)
# Small, so that a short text shows the factor.
ROPE = {"type": "yarn", "rope_theta": 50.0, "factor": 16.0, "original_max_position_embeddings": 256}
ROPE |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
CONFIG = {
    "model_type": "nemotron_labs_sigma",
    "auto_map": {"AutoConfig": "theirs.Config", "AutoModel": "theirs.Model"},
    "vocab_size": V,
    "hidden_size": H,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": HEAD_DIM,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 64,
    "rope_parameters": ROPE,
    "embed_dim": D,
    "block_size": BLOCK,
    "replaid_selfcond": True,
    "replaid_clean_ar_embedding": True,
    "replaid_disable_output_prior": False,
    "replaid_disable_time_conditioning": False,
    "schedule_parameterization": "projected_bernstein",
    "schedule_degree": 32,
    "include_ar_head": True,
}
LAYER = {
    "self_attn.q_proj": (H, H),
    "self_attn.k_proj": (H // 2, H),
    "self_attn.v_proj": (H // 2, H),
    "self_attn.o_proj": (H, H),
    "mlp.gate_proj": (48, H),
    "mlp.up_proj": (48, H),
    "mlp.down_proj": (H, 48),
    "input_layernorm": (H,),
    "post_attention_layernorm": (H,),
}
SHAPES = {
    **{f"encoder.layers.{layer}.{name}.weight": shape for layer in (0, 1) for name, shape in LAYER.items()},
    "encoder.embed_tokens.weight": (V, H),
    "encoder.norm.weight": (H,),
    "ar_head.weight": (V, H),
    "diffusion_head.weight": (V, H),
    "replaid_embedding_matrix.matrix": (V, D),
    "replaid_input_linear.weight": (H, D),
    "replaid_selfcond_linear.weight": (H, D),
    "replaid_gamma_linear.weight": (H, 64),
}


class Release:
    """`config` and `weights` are changes, in which None takes an entry out."""

    def __init__(self, folder, config=None, weights=None, *, dtype=torch.float32, shards=1):
        generator = torch.Generator().manual_seed(0)
        made = {name: (len(x) == 1) + 0.2 * torch.randn(x, generator=generator) for name, x in SHAPES.items()}
        increments = torch.rand(32, generator=generator) ** 3 * (torch.arange(32) % 5 != 2)
        made["noise_schedule.increment_values"] = increments / increments.sum()
        made["gamma_bounds.endpoint_values"] = torch.tensor(ENDPOINTS)
        stored = {name: x.to(dtype) for name, x in (made | (weights or {})).items() if x is not None}
        self.config = {key: value for key, value in (CONFIG | (config or {})).items() if value is not None}
        self.folder, self.weights = str(folder), {name: x.double() for name, x in stored.items()}

        build_tokenizer().save_pretrained(folder)
        files = {name: f"model{'-' * (index % shards)}.safetensors" for index, name in enumerate(stored)}
        if shards > 1:
            files = {name: f"part-{file}" for name, file in files.items()}
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
        for file in set(files.values()):
            save_file({name: stored[name] for name in stored if files[name] == file}, folder / file)
        (folder / "config.json").write_text(json.dumps(self.config))
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [V - 1]}))
        (folder / "theirs.py").write_text("raise SystemExit('remote code ran')")

    def hidden(self, x, visible):
        rope = self.config["rope_parameters"]
        first, theta = rope["original_max_position_embeddings"], rope["rope_theta"]
        low, high = (HEAD_DIM * math.log(first / (2 * math.pi * turns)) / (2 * math.log(theta)) for turns in (32, 1))
        low, high, pairs = max(math.floor(low), 0), math.ceil(high), torch.arange(HEAD_DIM // 2).double()
        ramp, factor = ((pairs - low) / (high - low)).clamp(0, 1), self.config["max_position_embeddings"] / first
        positions = torch.arange(len(x))[:, None]
        turn = (1j * positions * theta ** (-2 * pairs / HEAD_DIM) * (1 - ramp + ramp / factor)).exp()

        def rotated(heads):
            turned = torch.complex(*heads.chunk(2, dim=-1)) * turn
            return torch.cat([turned.real, turned.imag], dim=-1)

        for layer in (0, 1):
            w = {name.split(".")[-1]: self.weights[f"encoder.layers.{layer}.{name}.weight"] for name in LAYER}
            normed = F.rms_norm(x, (H,), w["input_layernorm"], 1e-5)
            q, k, v = ((normed @ w[f"{one}_proj"].T).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1) for one in "qkv")
            q = rotated(q) * (1 + 0.1 * (positions // first).double().log1p())
            attended = F.scaled_dot_product_attention(q, rotated(k), v, visible, enable_gqa=True)
            x = x + attended.transpose(0, 1).flatten(1) @ w["o_proj"].T
            normed = F.rms_norm(x, (H,), w["post_attention_layernorm"], 1e-5)
            x = x + (F.silu(normed @ w["gate_proj"].T) * (normed @ w["up_proj"].T)) @ w["down_proj"].T
        return F.rms_norm(x, (H,), self.weights["encoder.norm.weight"], 1e-5)

    def ar_logits(self, text):
        causal = torch.ones(len(text), len(text)).tril().bool()
        hidden = self.hidden(self.weights["encoder.embed_tokens.weight"][text], causal)
        return (hidden @ self.weights["ar_head.weight"].T).float()

    @property
    def table(self):
        return F.normalize(self.weights["replaid_embedding_matrix.matrix"], dim=-1)

    def block_logits(self, text, z, gamma, estimate=None, conditional=True):
        w, (alpha, sigma) = self.weights, scales(gamma)
        x = z / math.sqrt(alpha**2 / D + sigma**2) @ w["replaid_input_linear.weight"].T
        if not self.config["replaid_disable_time_conditioning"]:
            angles = gamma * torch.linspace(-5, 5, 32, dtype=torch.float64).exp()
            x = x + w["replaid_gamma_linear.weight"] @ torch.cat([angles.sin(), angles.cos()])
        if self.config["replaid_selfcond"] and estimate is not None:
            x = x + math.sqrt(D) * estimate @ w["replaid_selfcond_linear.weight"].T
        length = len(text) + BLOCK
        visible = torch.ones(length, length).tril().bool()
        visible[len(text) :] = (torch.arange(length) >= len(text)) | conditional
        hidden = self.hidden(torch.cat([w["encoder.embed_tokens.weight"][text], x]), visible)[len(text) :]
        prior = 0 if self.config["replaid_disable_output_prior"] else alpha / sigma**2 * z @ self.table.T
        return hidden @ w["diffusion_head.weight"].T + prior

    def generate(self, prompt, blocks, generator):
        """By the recommended settings, or as it was distilled. Returns each block's readout logits."""
        text, readouts, nfe = list(prompt), [], self.config.get("native_nfe")
        grid = torch.linspace(*ENDPOINTS[::-1], (nfe or 32) + 1, dtype=torch.float64).tolist()
        for _ in range(blocks):
            z, estimate = torch.randn(BLOCK, D, generator=generator).double(), None
            for gamma, following in pairwise(grid):
                (alpha, sigma), (next_alpha, next_sigma) = scales(gamma), scales(following)
                estimate = self.block_logits(text, z, gamma, estimate).softmax(-1) @ self.table
                if nfe:
                    z = next_alpha * estimate + next_sigma * torch.randn(BLOCK, D, generator=generator).double()
                    continue
                other = self.block_logits(text, z, gamma, conditional=False).softmax(-1) @ self.table
                steered = z / alpha + (other + 3 * (estimate - other) - z / alpha) / 0.3
                z = next_alpha * steered + next_sigma * (z - alpha * steered) / sigma
            readouts.append(self.block_logits(text, z, grid[-1], estimate).float())
            text += readouts[-1].argmax(-1).tolist()
        return torch.cat(readouts)


def scales(gamma):
    return (1 + math.exp(gamma)) ** -0.5, (1 + math.exp(-gamma)) ** -0.5
