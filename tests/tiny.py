"""Tiny random models, and stock transformers as the source of expected values."""

import copy
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lit_dlm.data.batching.batch import Batch, Documents

ROOT = Path(__file__).parent.parent
SHARED_DATA = ROOT.parent / "shared" / "data"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Wide initial weights make the logits sharp and dependent on the context, as a trained model's are.
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
}


def tiny(method, family="qwen3", config=None, **settings):
    torch.manual_seed(0)
    model = method(f"builtin:{family}", config_overrides={**SIZES, **(config or {})}, **settings)
    with torch.no_grad():
        for parameter in model.backbone.parameters():
            if parameter.ndim == 1:  # norms start at 1 and biases at 0, which would hide mistakes
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def stock(model):
    """transformers' own model with eager attention and the same weights."""
    config = copy.deepcopy(model.backbone.transformer.config)
    plain = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    plain.load_state_dict(model.backbone.plain_weights())
    return plain.eval()


@torch.no_grad()
def masked_logits(plain, token_ids, visible, positions=None):
    """Logits [L, V] under a dense [L, L] visibility matrix."""
    mask = torch.zeros(visible.shape).masked_fill(~visible, -1e30)[None, None]
    positions = torch.arange(len(token_ids)) if positions is None else positions
    return plain(torch.tensor([token_ids]), attention_mask=mask, position_ids=positions[None]).logits[0]


@torch.no_grad()
def sequence_law(plain, prompt, length, *, temperature, top_k, top_p=1.0):
    """The probability of every continuation, under transformers' own warpers."""
    law = {(): 1.0}
    for _ in range(length):
        longer = {}
        for start, p in law.items():
            logits = plain(torch.tensor([[*prompt, *start]])).logits[:, -1].double()
            for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
                logits = warper(None, logits)
            longer |= {(*start, token): p * q for token, q in enumerate(logits.softmax(-1)[0].tolist()) if q}
        law = longer
    return law


def block_causal(length, block_size):
    block = torch.arange(length) // block_size
    return block[:, None] >= block[None, :]


def random_tokens(length, seed=0):
    """Ordinary tokens: none is special."""
    return torch.randint(0, 250, (length,), generator=torch.Generator().manual_seed(seed + 1000 * length)).tolist()


def chat(*parts):
    """A document whose parts are in turn prompt and answer."""
    token_ids = [token for part in parts for token in part]
    return token_ids, [index % 2 == 1 for index, part in enumerate(parts) for _ in part]


def documents(*chats):
    return Documents.from_lists(*zip(*chats, strict=True))


def whole_batch(whole, seed=0):
    return Batch(whole, range(len(whole.lengths)), seed)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
