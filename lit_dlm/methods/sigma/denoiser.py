"""What Sigma adds to a backbone: the geometry, and the ways into and out of the noisy stream.

Only the head's matmul follows the precision setting, with its sums in fp32. All else stays in fp32 or better: in
bf16, 6 − 0.01 is 6.
"""

import math
from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_dlm.backbone.linear import Linear
from lit_dlm.backbone.losses import map_chunks
from lit_dlm.backbone.scaling.fused_loss import Loss, Product, fused_loss
from lit_dlm.backbone.scaling.matmuls import compute_dtype, linear_in_fp32
from lit_dlm.backbone.scaling.sequences import own_rows
from lit_dlm.methods.sigma.schedule import BernsteinSchedule, TanhSchedule, alpha, sigma
from lit_dlm_kernels import vocabulary

FREQUENCIES = 32


class Geometry(nn.Module):
    """Where the tokens lie on the unit sphere, and how they are noised."""

    def __init__(
        self, vocab_size: int, latent_size: int, endpoints: tuple[float, float], bernstein_degree: int = 0
    ) -> None:
        super().__init__()
        self.embeddings = nn.Parameter(F.normalize(torch.randn(vocab_size, latent_size), dim=-1))
        self.schedule = (
            BernsteinSchedule(*endpoints, bernstein_degree) if bernstein_degree else TanhSchedule(*endpoints)
        )

    def table(self) -> Tensor:
        """E, [V, d]."""
        return F.normalize(self.embeddings, dim=-1)


class Denoiser(nn.Module):
    """Shapes: z is [..., d], and γ broadcasts against it."""

    def __init__(
        self,
        token_embeddings: Tensor,
        latent_size: int,
        endpoints: tuple[float, float],
        *,
        bernstein_degree: int = 0,
        output_prior: bool = True,
        time_conditioning: bool = True,
    ) -> None:
        super().__init__()
        vocab_size, width = token_embeddings.shape
        self.vocab_size, self.latent_size = vocab_size, latent_size
        self.output_prior, self.time_conditioning = output_prior, time_conditioning
        self.geometry = Geometry(vocab_size, latent_size, endpoints, bernstein_degree)
        self.from_latent = nn.Linear(latent_size, width, bias=False)
        self.from_estimate = nn.Linear(latent_size, width, bias=False)
        self.from_level = nn.Linear(2 * FREQUENCIES, width, bias=False)
        self.head = Linear(width, vocab_size, bias=False)
        # The backbone then meets inputs of the size that it is used to.
        nn.init.normal_(self.from_latent.weight, std=float(token_embeddings.detach().std()) / math.sqrt(latent_size))
        for layer in (self.from_estimate, self.from_level, self.head):
            nn.init.zeros_(layer.weight)
        self.from_level.requires_grad_(time_conditioning)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.to(torch.bfloat16)` may move these weights, but not round them."""

        def unrounded(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(unrounded, recurse)

    def inputs(self, z: Tensor, gamma: Tensor, estimate: Tensor | None = None) -> Tensor:
        """W_z z / √(α²/d + σ²) + W_sc √d e_sc + W_γ [sin ωγ, cos ωγ] / √32, as [..., H].

        The features of γ have unit length. Unscaled, Adam grows their term until it drowns z.
        """
        angles = gamma * torch.linspace(-5, 5, FREQUENCIES, dtype=gamma.dtype, device=gamma.device).exp()
        scaled = z / (alpha(gamma) ** 2 / self.latent_size + sigma(gamma) ** 2).sqrt()
        estimate = torch.zeros_like(z) if estimate is None else estimate
        with torch.autocast(z.device.type, enabled=False):
            inputs = self.from_latent(scaled.float()) + self.from_estimate(
                math.sqrt(self.latent_size) * estimate.float()
            )
            if not self.time_conditioning:
                return inputs
            features = torch.cat([angles.sin(), angles.cos()], dim=-1).float() / math.sqrt(FREQUENCIES)
            return inputs + self.from_level(features)

    def logits(self, hidden: Tensor, evidence: Tensor, table: Tensor) -> Tensor:
        """W_diff h + (α/σ²) z Eᵀ, as [n, V]. The second term is the exact log-likelihood of z under each token."""
        return self.with_prior(self.head_logits(hidden), evidence, table)

    def head_logits(self, hidden: Tensor) -> Tensor:
        """W_diff h in decoding, where a decoder may have put a faster layer in the head's place."""
        with torch.autocast(hidden.device.type, enabled=False):
            return self.head(hidden.float())

    def with_prior(self, logits: Tensor, evidence: Tensor, table: Tensor) -> Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            return torch.addmm(logits, evidence, table.T) if self.output_prior else logits

    def expected_embedding(self, head_logits: Tensor, evidence: Tensor, table: Tensor) -> Tensor:
        """ê = softmax(logits) E, as [n, d]."""
        return vocabulary.posterior(head_logits, evidence if self.output_prior else None, table)[1]

    def rounded_head(self) -> Tensor:
        """W_diff, as a training pass multiplies by it."""
        return self.head.weight.to(compute_dtype(self.head.weight))

    def mean(self, hidden: Tensor, z: Tensor, gamma: Tensor, *, head: Tensor | None = None) -> Tensor:
        """ê, in the shape of z. A training pass gives its `rounded_head`. With a gradient, the logits are kept."""
        table, own = self.geometry.table(), own_rows(z[..., 0].numel())

        def of_chunk(hidden: Tensor, evidence: Tensor) -> Tensor:
            logits = self.head_logits(hidden) if head is None else linear_in_fp32(hidden, head)
            return self.expected_embedding(logits, evidence, table)

        rows = (x.flatten(0, -2)[own.rows] for x in (hidden, evidence(z, gamma)))
        return own.gather(map_chunks(of_chunk, *rows, width=self.vocab_size, recompute=False)).view_as(z)

    def errors(self, hidden: Tensor, evidence: Tensor, targets: Tensor, weights: Tensor | None = None) -> Loss:
        """Terms [n, 2]: the cross-entropy of the logits, and ‖ê − e_x‖²."""
        table, dtype = self.geometry.table(), compute_dtype(self.head.weight)

        def terms_of(logits: Tensor, evidence: Tensor, targets: Tensor, truth: Tensor, table: Tensor) -> Tensor:
            losses, mean = vocabulary.posterior(logits, evidence if self.output_prior else None, table, targets, dtype)
            return torch.stack([losses, (mean - truth).square().sum(-1)], dim=-1)

        product, rows = Product(hidden, self.head.weight), (evidence, targets, table[targets])
        return fused_loss([product], terms_of, *rows, weights=weights, shared=[table], in_fp32=True)


def evidence(z: Tensor, gamma: Tensor) -> Tensor:
    """(α/σ²) z, the latent's side of the output prior."""
    return (alpha(gamma) / sigma(gamma) ** 2 * z).float()
