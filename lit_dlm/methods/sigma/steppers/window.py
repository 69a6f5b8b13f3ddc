"""The passes over one block of latents after each row's text."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lit_dlm.backbone.kv.cache import KVCache, Pass
from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.transfer import int_tensor
from lit_dlm.engine.row import Row


class Reading(NamedTuple):
    inputs: Pass  # with places for the noisy inputs, in the order [row, branch, column]
    outputs: Tensor  # [R, branches · B + 1] a row's noisy queries, and then its last clean one


class Window(NamedTuple):
    """A block's denoising passes, and the last pass, which has one branch and gives the tokens.

    Whichever comes first also reads, and so caches, the tokens that the last block committed. Noisy keys go to the
    scratch space after a row's text, one branch after the other, and are never kept.
    """

    first: Reading | None
    later: Reading | None
    last: Reading

    @classmethod
    def plan(cls, cache: KVCache, rows: Sequence[Row], size: int, branches: tuple[bool, ...], steps: int) -> "Window":
        """For `steps` denoising passes. `branches` says for each whether it sees the text before the block."""
        first, later = (plan_pass(cache, rows, size, branches) if steps > index else None for index in (0, 1))
        return cls(first, later, plan_pass(cache, rows, size, (True,)))


def plan_pass(cache: KVCache, rows: Sequence[Row], size: int, branches: tuple[bool, ...]) -> Reading:
    queries: list[tuple[int, ...]] = []  # token, write index, position, second position, the two ranges
    outputs, widths = [], []
    for index, row in enumerate(rows):
        end, first = len(row.tokens), len(queries)
        queries += [(row.tokens[at], at, at, 0, 0, at + 1, 0, 0) for at in range(row.cached, end)]
        row.cached, noisy = end, len(queries)
        for branch, sees_prefix in enumerate(branches):
            own = end + branch * size
            places = Pass.places((index * len(branches) + branch) * size, size)
            ranges = (0, end * sees_prefix, own, own + size)
            queries += [(place, own + i, end + i, end, *ranges) for i, place in enumerate(places)]
        outputs.append([*range(noisy, len(queries)), max(first, noisy - 1)])
        widths.append(len(queries) - first)
    table = int_tensor(queries)
    layout = cache.lay_out(Layout(table[:, 2], table[:, 4:], table[:, 3]), table[:, 1], [x.slot for x in rows], widths)
    return Reading(Pass(table[:, 0], layout), int_tensor(outputs))
