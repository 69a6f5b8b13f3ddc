"""One sequence on several ranks (DeepSpeed-Ulysses, arXiv 2309.14509).

The ranks of a group all get the same documents, and each takes a part of the tokens through the layers. For attention
they trade that for all tokens of a part of the heads. Outside the layers and the vocabulary losses they compute the
same, so each reports its share of the loss, and gradients flow back through the exchanges.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import gcd
from typing import Any, NamedTuple

import torch
import torch.distributed._functional_collectives as collectives
from torch import Tensor

from lit_dlm_kernels.sizes import cdiv


class SequenceGroup(NamedTuple):
    name: Any  # of the process group, which compiled code can take as a constant
    size: int
    rank: int

    def exchange(self, parts: Tensor) -> Tensor:
        """[size, ...] → [size, ...]: part i goes to rank i, and comes from it."""
        return collectives.wait_tensor(
            collectives.all_to_all_single_autograd(parts.contiguous(), None, None, self.name)
        )

    def attend(self, attention: Callable[..., Tensor], length: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`attention` on all `length` tokens, for this rank's padded part of them, [n, heads, D] each."""
        # With fewer key heads than ranks, several ranks need the same one.
        copies = self.size // gcd(self.size, k.shape[1])
        k, v = (x.repeat_interleave(copies, dim=1) for x in (k, v)) if copies > 1 else (k, v)
        parts = [x.unflatten(1, (self.size, -1)).transpose(0, 1) for x in (q, k, v)]
        whole = self.exchange(torch.cat(parts, dim=2)).flatten(0, 1)[:length]
        out = attention(*whole.split([part.shape[2] for part in parts], dim=1))
        out = self.exchange(_padded(out, self.size * q.shape[0]).unflatten(0, (self.size, -1)))
        return out.transpose(0, 1).flatten(1, 2)


class OwnRows(NamedTuple):
    """This rank's part of `length` rows, which all ranks of its group hold. Without a group, all of them."""

    group: SequenceGroup | None
    length: int
    each: int

    @property
    def rows(self) -> slice:
        first = self.group.rank * self.each if self.group else 0
        return slice(first, first + self.each)

    def padded(self, x: Tensor) -> Tensor:
        """`x[rows]`, with zeros up to the size that all parts have."""
        return _padded(x[self.rows], self.each) if self.group else x

    def gather(self, own: Tensor) -> Tensor:
        if self.group is None or not self.length:
            return own
        own = _padded(own, self.each)
        return self.group.exchange(own.expand(self.group.size, *own.shape)).flatten(0, 1)[: self.length]

    def add_up(self, own: Tensor) -> Tensor:
        return own if self.group is None else self.group.exchange(own.expand(self.group.size)).sum()


_GROUP: ContextVar[SequenceGroup | None] = ContextVar("sequence_group", default=None)


@contextmanager
def splitting_among(group: SequenceGroup | None) -> Iterator[None]:
    """Inside it, the ranks of this group make the same calls on the same tensors."""
    outer = _GROUP.set(group)
    try:
        yield
    finally:
        _GROUP.reset(outer)


def own_rows(count: int, multiple: int = 1) -> OwnRows:
    group = None if torch.compiler.is_compiling() else _GROUP.get()
    return OwnRows(group, count, count if group is None else multiple * cdiv(count, group.size * multiple))


def _padded(x: Tensor, rows: int) -> Tensor:
    return torch.constant_pad_nd(x, (0, 0) * (x.ndim - 1) + (0, rows - x.shape[0]))
