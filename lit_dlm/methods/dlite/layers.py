"""A Qwen3-style layer whose keys also come from states that it never updates."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_dlm.backbone.linear import Linear

#: q [A, Q, heads, D] and the round's own k, v [A, S + Q, kv_heads, D] → [A, Q, heads, D]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Sizes(NamedTuple):
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    eps: float


class Rotation(NamedTuple):
    cos: Tensor  # [..., 1, D]
    signed_sin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """Rotates the tokens of x [..., T, heads, D], which are the last T of the positions."""
        cos, sin = (table[..., table.shape[-3] - x.shape[-3] :, :, :] for table in self)
        return (x * cos + x.roll(x.shape[-1] // 2, dims=-1) * sin).to(x.dtype)


class Rope(nn.Module):
    bits: Tensor

    def __init__(self, frequencies: Tensor, scale: float = 1.0) -> None:
        super().__init__()
        self.scale = scale
        # As integers, which a cast of the model to bf16 leaves alone.
        self.register_buffer("bits", frequencies.float().view(torch.int32), persistent=False)

    def forward(self, positions: Tensor) -> Rotation:
        angles = positions[..., None, None] * self.bits.view(torch.float32)
        cos, sin = (x if self.scale == 1 else x * self.scale for x in (angles.cos(), angles.sin()))
        return Rotation(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))


class Norm(nn.RMSNorm):
    """In its input's precision, also when FSDP hands it a weight in bf16."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), eps=self.eps)


class DraftLayer(nn.Module):
    entry_points = ("history",)  # for which a sharded layer is gathered too

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.head_dim = sizes.width, sizes.head_dim
        self.attention_norm, self.mlp_norm = Norm(width, sizes.eps), Norm(width, sizes.eps)
        self.q_norm, self.k_norm = Norm(self.head_dim, sizes.eps), Norm(self.head_dim, sizes.eps)
        self.q = Linear(width, sizes.heads * self.head_dim, bias=False)
        self.kv = Linear(width, 2 * sizes.kv_heads * self.head_dim, bias=False)
        self.out = Linear(sizes.heads * self.head_dim, width, bias=False)
        self.gate_up = Linear(width, 2 * sizes.intermediate, bias=False)
        self.down = Linear(sizes.intermediate, width, bias=False)

    def history(self, states: Tensor, rotate: Rotation) -> tuple[Tensor, Tensor]:
        k, v = self._keys_and_values(states, rotate)
        return k, v.clone()  # FSDP warns of a view

    def _keys_and_values(self, states: Tensor, rotate: Rotation) -> tuple[Tensor, Tensor]:
        k, v = self.kv(states).unflatten(-1, (-1, self.head_dim)).chunk(2, dim=-2)
        return rotate(self.k_norm(k.float())).to(v.dtype), v

    def forward(self, x: Tensor, slots: Tensor, rotate: Rotation, attend: Attend) -> Tensor:
        """x is [A, Q, width], and slots [A, S, width]."""
        normed = self.attention_norm(x)
        k, v = self._keys_and_values(torch.cat([slots, normed], dim=1), rotate)
        q = rotate(self.q_norm(self.q(normed).unflatten(-1, (-1, self.head_dim)).float())).to(v.dtype)
        x = x + self.out(attend(q, k, v).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


def attend_within_round(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Without history a round sees all of itself and nothing else, which takes no mask."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2)
