"""SUSReg: a pull on the embeddings towards the uniform distribution on the sphere."""

from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_dlm.backbone.losses import map_chunks
from lit_dlm.backbone.transfer import upload
from lit_dlm.errors import require
from lit_dlm.storage.settings import SAVED_IF_CHANGED

# Of 17 trapezoid nodes on [−5, 5], the one at 0 adds nothing and the others come in equal pairs.
NODES = 8
LIMIT = 5.0
CHUNK_TENSORS = 4  # angles, sines, cosines and a gradient


@dataclass(frozen=True)
class SUSReg:
    """Compares random projections of the embeddings with those of a uniform sphere.

    s(E) = (V/M) Σ_m ∫ |mean_v exp(i c u ⟨a_m, E_v⟩) − φ(c u)|² exp(−u²/2) du

    Args:
        weight: The paper's λ. The term grows with the vocabulary, so a tiny one needs more.
        directions: M, drawn afresh at each step.
        frequency_scale: c. It is 1 in the paper and √d in its source.
        tokens: `all`, as in the paper, or only those `used` in the training data's answers. Where few are used, the
            others alone can satisfy the statistic.
    """

    weight: float = 0.005
    directions: int = 512
    frequency_scale: float = 1.0
    tokens: Literal["all", "used"] = field(default="all", metadata=SAVED_IF_CHANGED)

    def __post_init__(self) -> None:
        require(self.weight >= 0, f"susreg.weight must be 0 or more, not {self.weight}.")
        require(self.directions >= 1, f"susreg.directions must be at least 1, not {self.directions}.")
        require(self.tokens in ("all", "used"), f"susreg.tokens must be all or used, not {self.tokens}.")
        # Beyond this, φ's series cancels away its precision.
        require(0 < self.frequency_scale <= 8, f"susreg.frequency_scale must be in (0, 8], not {self.frequency_scale}.")

    def statistic(self, table: Tensor, generator: torch.Generator, part: slice = slice(None)) -> Tensor:
        """s(E), or the contribution of a part of its directions."""
        vocab_size, latent_size = table.shape
        directions = F.normalize(torch.randn(self.directions, latent_size, generator=generator), dim=-1)[part]
        u = torch.arange(1, NODES + 1, dtype=torch.float64) * LIMIT / NODES
        weights = 2 * LIMIT / NODES * torch.exp(-(u**2) / 2)
        weights[-1] /= 2
        frequencies = self.frequency_scale * u
        target = sphere_characteristic(frequencies, latent_size)
        directions, weights, frequencies, target = (
            upload(x.float(), table.device) for x in (directions, weights, frequencies, target)
        )

        def of_chunk(directions: Tensor) -> Tensor:
            with torch.autocast(table.device.type, enabled=False):
                angles = (directions @ table.T)[:, None] * frequencies[:, None]
                return ((angles.cos().mean(-1) - target).square() + angles.sin().mean(-1).square()) @ weights

        return (
            map_chunks(of_chunk, directions, width=CHUNK_TENSORS * NODES * vocab_size).sum()
            * vocab_size
            / self.directions
        )


def sphere_characteristic(u: Tensor, dimension: int) -> Tensor:
    """φ(u) = ₀F₁(; d/2; −u²/4): the characteristic function of one coordinate of a uniform point on the sphere."""
    k = torch.arange(100, dtype=torch.float64)
    return 1 + (-(u[:, None] ** 2) / 4 / ((dimension / 2 + k) * (k + 1))).cumprod(-1).sum(-1)
