"""The residual heads, and the walk through a segment of the fine grid on their estimates."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_dlm.methods.sigma.steering import sharpen


class ResidualHeads(nn.Module):
    """An MLP for each of the G = segments × nodes fine intervals. They are stacked, so that none is ever unused."""

    def __init__(self, segments: int, nodes: int, width: int, hidden_size: int, latent_size: int) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.randn(segments, nodes, width, hidden_size) / math.sqrt(width))
        self.first_bias = nn.Parameter(torch.zeros(segments, nodes, 1, hidden_size))
        self.last = nn.Parameter(torch.zeros(segments, nodes, hidden_size, 2 * latent_size))
        self.last_bias = nn.Parameter(torch.zeros(segments, nodes, 1, 2 * latent_size))

    def forward(self, segment: int | Tensor, hidden: Tensor, anchor: Tensor) -> Tensor:
        """e_j = exp(2 tanh s_j) ⊙ anchor + r_j. hidden [M, B, H] and anchor [M, B, d] → [M, nodes, B, d]."""
        weights = self.first, self.first_bias, self.last, self.last_bias
        # Indexing by a scalar tensor would read it on the host.
        first, first_bias, last, last_bias = (
            x[segment] if isinstance(segment, int) else x.index_select(0, segment[None])[0] for x in weights
        )
        with torch.autocast(hidden.device.type, enabled=False):
            # Pretrained models differ widely in the size of their last hidden state.
            states = F.rms_norm(hidden.float().flatten(0, 1), hidden.shape[-1:])
            outputs = F.silu(states @ first + first_bias) @ last + last_bias
        scale, shift = outputs.unflatten(1, hidden.shape[:2]).transpose(0, 1).chunk(2, dim=-1)
        return torch.exp(2 * scale.tanh()) * anchor[:, None] + shift


def roll_out(y: Tensor, estimates: Tensor, interval: Tensor, score_temperature: float) -> Tensor:
    """DDIM from y [M, B, d] over intervals of γ of equal length, without the network: [M, nodes + 1, B, d]."""
    r, visited = torch.exp(-interval / 2), [y]
    for estimate in estimates.unbind(1):
        visited.append(r * visited[-1] + (1 - r) * sharpen(estimate, visited[-1], score_temperature))
    return torch.stack(visited, dim=1)
