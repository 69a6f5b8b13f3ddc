"""Checking drafted tokens against the model that they stand in for, so that its output does not change."""

import torch
from torch import Tensor

from lit_dlm.engine.row import unless_not_finite
from lit_dlm.engine.sampler import draw_tokens
from lit_dlm.engine.stepping.choosing import Chooser
from lit_dlm.engine.stepping.steered import SteeredChooser

NO_DRAFT = -1  # fills a row that has fewer drafts than others


def verify(chooser: Chooser, logits: Tensor, drafts: Tensor, uniform: Tensor, proposal: Tensor | None = None) -> Tensor:
    """[R, K + 1]: each row's accepted drafts, then one token of the model's own, then NO_DRAFT.

    Greedy decoding accepts the drafts that are the argmax. Sampling accepts y with probability min(1, p(y) / q(y)),
    and after a rejection draws from max(p − q, 0).

    Args:
        logits: [R, K + 1, V], the model's before each draft and after the last.
        drafts: [R, K].
        uniform: [R, K + 1] or wider. The first number is for the model's own token.
        proposal: [R, K, V], the q that the drafts were drawn from. Without it they count as certain.
    """
    if isinstance(chooser, SteeredChooser):
        return chooser.steer(
            lambda plain, adjusted: verify(plain, adjusted, drafts, uniform, proposal), logits, read_verified(drafts)
        )
    rows, count = drafts.shape
    if chooser.is_greedy:
        best = logits.argmax(-1)
        accepted = (drafts == best[:, :-1]).cumprod(-1).sum(-1, keepdim=True)
        own = best.gather(1, accepted)
    else:
        p = chooser.probabilities(logits.flatten(0, 1)).view_as(logits)
        chosen, present = drafts.clamp(min=0)[..., None], (drafts != NO_DRAFT)[..., None]
        q = torch.zeros_like(p)
        q[:, :-1] = (torch.zeros_like(p[:, :-1]).scatter(-1, chosen, 1) if proposal is None else proposal) * present
        passes = present & (uniform[:, 1 : count + 1, None] * q.gather(-1, chosen) < p.gather(-1, chosen))
        accepted = passes.cumprod(1).sum(1)
        at = (torch.arange(rows, device=p.device), accepted[:, 0])
        residual = (p[at] - q[at]).clamp(min=0)
        # If p and q differ by rounding alone, nothing may be left.
        own = draw_tokens(residual.where(residual.sum(-1, keepdim=True) > 0, p[at]), uniform[:, 0])[:, None]
    column = torch.arange(count + 1, device=drafts.device)
    tokens = torch.cat([drafts, own], dim=1).where(column < accepted, own)
    return unless_not_finite(tokens, logits).masked_fill(column > accepted, NO_DRAFT)


def read_verified(verified: Tensor) -> list[list[int]]:
    """What `verify` gave, as a list of tokens for each row. This waits for the device."""
    return [[token for token in row if token != NO_DRAFT] for row in verified.tolist()]
