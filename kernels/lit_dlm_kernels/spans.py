"""Which keys each query sees: four integers per query in place of a mask."""

from collections.abc import Callable, Hashable
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

Plan = TypeVar("Plan")

# By the identity of their ranges.
_alive: WeakValueDictionary[int, "Spans"] = WeakValueDictionary()


class Spans:
    """Query i of row b sees key j when start1 ≤ j < end1 or start2 ≤ j < end2.

    A range with end ≤ start is empty. The two ranges may overlap or come in either order, and
    both are clipped to [0, key_length). Make one object per forward pass and give it to every
    layer: what a backend derives from the ranges is built on first use and kept here.

    Args:
        ranges: Integers [B, Tq, 4] = (start1, end1, start2, end2), on the device of the queries.
        key_length: Tk, the number of keys in each row.
    """

    def __init__(self, ranges: Tensor, key_length: int) -> None:
        if ranges.ndim != 3 or ranges.shape[-1] != 4:
            raise ValueError(f"ranges must have shape [batch, queries, 4], not {list(ranges.shape)}.")
        if ranges.is_floating_point() or ranges.is_complex() or ranges.dtype == torch.bool:
            raise ValueError(f"ranges must hold integers, not {ranges.dtype}.")
        if key_length < 0:
            raise ValueError(f"key_length must not be negative, but is {key_length}.")
        # Clipped rather than checked, because a check would wait for the GPU.
        self.ranges = ranges.long().clamp(0, key_length).contiguous()
        self.key_length = key_length
        self._plans: dict[Hashable, Any] = {}
        if not torch.compiler.is_compiling():
            _alive[id(self.ranges)] = self

    @staticmethod
    def owner_of(ranges: Tensor, key_length: int) -> "Spans | None":
        """The spans whose very `ranges` these are, if they were made outside compiled code."""
        spans = _alive.get(id(ranges))
        return spans if spans is not None and spans.ranges is ranges and spans.key_length == key_length else None

    @classmethod
    def from_clipped(cls, ranges: Tensor, key_length: int) -> Self:
        """Share the `ranges` of other spans, which saves a kernel launch."""
        spans = cls.__new__(cls)
        spans.ranges, spans.key_length, spans._plans = ranges, key_length, {}
        return spans

    def cached(self, build: Callable[..., Plan], *settings: Hashable) -> Plan:
        """`build(self, *settings)`, computed once."""
        key = (build, *settings)
        if key not in self._plans:
            self._plans[key] = build(self, *settings)
        return self._plans[key]


def visible_keys(ranges: Tensor, key_length: int) -> Tensor:
    """Spell ranges [..., 4] out as booleans [..., key_length]."""
    key = torch.arange(key_length, device=ranges.device, dtype=ranges.dtype)
    start1, end1, start2, end2 = ranges.unsqueeze(-1).unbind(-2)
    return ((start1 <= key) & (key < end1)) | ((start2 <= key) & (key < end2))


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """0 where visible and −∞ elsewhere. A large enough stale key would outweigh any finite penalty."""
    return torch.where(visible, 0.0, -torch.inf).to(dtype)


def split_into_tiles(ranges: Tensor, tile_size: int) -> Tensor:
    """[B, Tq, 4] → [B, tiles, tile_size, 4]. The queries that fill the last tile see nothing."""
    padded = torch.nn.functional.pad(ranges, (0, 0, 0, -ranges.shape[1] % tile_size))
    return padded.unflatten(1, (-1, tile_size))
