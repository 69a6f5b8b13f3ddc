import math

import torch

from lit_dlm import SigmaContinuous
from tests.tiny import tiny

B = 4


def sigma_model(family="qwen3", config=None, **settings):
    """With its zero-initialised layers filled in, so that every input matters."""
    model = tiny(SigmaContinuous, family, config, **{"block_size": B, **settings})
    for layer in (model.denoiser.from_estimate, model.denoiser.from_level, model.denoiser.head):
        torch.nn.init.normal_(layer.weight, std=0.3 if layer is model.denoiser.head else 0.05)
    return model


def with_exact_denoiser(model, probabilities, embeddings):
    """For an i.i.d. source over the first few tokens, logits = log π + output prior is the exact denoiser."""
    denoiser, width = model.denoiser, model.backbone.token_embeddings.shape[1]
    with torch.no_grad():
        denoiser.geometry.embeddings[: len(embeddings)] = embeddings
        denoiser.head.weight.fill_(-1e6 / width)
        for token, p in enumerate(probabilities):
            denoiser.head.weight[token] = math.log(p) / width
    model.backbone.forward = lambda inputs, layout, outputs: torch.ones(len(outputs), width)
    return model


def stock_hidden(plain, embeddings, visible, positions):
    mask = torch.zeros(visible.shape).masked_fill(~visible, -1e30)[None, None]
    return plain.model(inputs_embeds=embeddings[None], attention_mask=mask, position_ids=positions[None])[0][0]


@torch.no_grad()
def dense_logits(model, plain, prefix, z, gamma, estimate=None, conditional=True):
    """The formulas of the paper for one block, on stock transformers: [B, V]."""
    denoiser, gamma, (size, d) = model.denoiser, torch.as_tensor(gamma, dtype=torch.float64), z.shape
    alpha2, sigma2 = torch.sigmoid(-gamma), torch.sigmoid(gamma)
    angles = torch.linspace(-5, 5, 32, dtype=torch.float64).exp() * gamma
    inputs = (z / (alpha2 / d + sigma2).sqrt()).float() @ denoiser.from_latent.weight.T
    inputs += torch.cat([angles.sin(), angles.cos()]).float() @ denoiser.from_level.weight.T / math.sqrt(32)
    if estimate is not None:
        inputs += math.sqrt(d) * estimate.float() @ denoiser.from_estimate.weight.T
    length = len(prefix) + size
    visible = torch.ones(length, length).tril().bool()
    visible[len(prefix) :] = (torch.arange(length) >= len(prefix)) | conditional
    clean = plain.model.embed_tokens(torch.tensor(prefix, dtype=torch.int64))
    hidden = stock_hidden(plain, torch.cat([clean, inputs]), visible, torch.arange(length))[len(prefix) :]
    return hidden @ denoiser.head.weight.T + (alpha2.sqrt() / sigma2 * z).float() @ unit_embeddings(model).T


def unit_embeddings(model):
    embeddings = model.denoiser.geometry.embeddings.detach()
    return embeddings / embeddings.norm(dim=-1, keepdim=True)
