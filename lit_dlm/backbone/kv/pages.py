"""The memory behind the engine's cache: pages of keys and values, which rows hold and share."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from lit_dlm.backbone.compiling import may_vary
from lit_dlm.backbone.transfer import upload

PAGE = 64  # tokens
# Two pages belong to no row. Padding reads the first, which stays zero, and writes to the second.
BLANK_PAGE, SCRAP_PAGE, FIRST_PAGE = 0, 1, 2


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PagePool:
    """`size` pages at a fixed address. Only `grow` moves them, up to a size of `most`.

    A page is free, held by rows, or idle: no row holds it, but the prefix cache has sealed it, and it keeps its keys
    until it is the least recently used and there is no free one.
    """

    def __init__(self, size: int, most: int | None = None) -> None:
        self.size, self.most = size, max(size, most or 0)
        # Keys and values, each [Hkv, places, D], made at a layer's first write. Page p has the places from p · PAGE.
        # They are not views of one tensor, because a compiled write through a view may copy all of it.
        self.layers: dict[Hashable, tuple[Tensor, ...]] = {}
        self._untouched = FIRST_PAGE  # from here on, a CPU's memory has not been written and so costs nothing
        self._free: list[int] = []  # a heap: lowest first keeps a lone row's pages consecutive
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._seals: dict[int, tuple[int, Callable[[], None]]] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        """The pages that are free or idle."""
        return self.size - self.held

    @property
    def room(self) -> int:
        """The pages that can still be taken, if it grows."""
        return self.most - self.held

    @property
    def is_whole(self) -> bool:
        """False if memory ran out while it grew."""
        return all(x.shape[1] == (FIRST_PAGE + self.size) * PAGE for x in self._tensors())

    def storage(self, layer: Hashable, like: Tensor, value_like: Tensor | None = None) -> tuple[Tensor, ...]:
        """A layer's keys and values, for tokens of the dtype, device and shape [N, Hkv, D] of `like`."""
        if layer not in self.layers:
            likes = like, like if value_like is None else value_like
            self.layers[layer] = tuple(self._allocate(x, x.shape[1]) for x in likes)
        return self.layers[layer]

    def write(self, layer: Hashable, places: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        """Put k, v [N, Hkv, D] at `places` [N], and return the layer's storage."""
        stored = self.storage(layer, k, v)
        for whole, new in zip(stored, (k, v), strict=True):
            whole[:, places] = new.transpose(0, 1)
        return stored

    def move(self, sources: Tensor, places: Tensor) -> None:
        """Copy the keys and values of all layers from some places [n] to others."""
        stored = list(self._tensors())
        sources, places = (upload(index, stored[0].device) for index in (sources, places))
        for whole in stored:
            whole.index_copy_(1, places, whole.index_select(1, sources))

    def take(self, *, clear: bool = False) -> int:
        """A page for one row alone. Unless it is cleared, it has zeros or another row's keys."""
        if not self.available and not self.grow(1):
            raise MemoryError("The cache has no page left.")
        is_new = not self._free and self._untouched < FIRST_PAGE + self.size
        if is_new:
            page, self._untouched = self._untouched, self._untouched + 1
        elif self._free:
            page = heapq.heappop(self._free)
        else:
            page, _ = self._idle.popitem(last=False)
            self._seals.pop(page)[1]()
        self._holders[page] = 1
        for whole in self._tensors() if is_new or clear else ():
            if whole.is_cpu or not is_new:  # a device's pool starts as zeros
                _page_of(whole, page).zero_()
        return page

    def copy(self, source: int, count: int = PAGE) -> int:
        """A page for one row alone, with the first `count` keys of `source`, and then zeros."""
        page = self.take()
        for whole in self._tensors():
            if page != source:  # an idle source may just have been evicted
                _page_of(whole, page).copy_(_page_of(whole, source))
            if count < PAGE:
                _page_of(whole, page)[:, count:] = 0
        return page

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] += 1

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if page in self._seals:
            self._idle[page] = None
        else:
            heapq.heappush(self._free, page)

    def touch(self, page: int) -> None:
        """Count an idle page as just used."""
        if page in self._idle:
            self._idle.move_to_end(page)

    def seal(self, page: int, count: int, forget: Callable[[], None]) -> None:
        """The first `count` keys of a held page must not change any more. `forget` is called when it is evicted."""
        if page in self._seals:
            self._seals[page][1]()
        self._seals[page] = count, forget

    def sealed(self, page: int) -> int:
        return self._seals[page][0] if page in self._seals else 0

    def grow(self, count: int) -> bool:
        """Add at least `count` pages, if `most` allows. This ends the graphs, so the size doubles."""
        if self.size + count > self.most:
            return False
        self.size = min(self.most, max(2 * self.size, self.size + count))
        used = slice(None), slice(self._untouched * PAGE)
        for layer, stored in self.layers.items():
            grown = tuple(self._allocate(old, len(old)) for old in stored)
            for new, old in zip(grown, stored, strict=True):
                new[used] = old[used]
            self.layers[layer] = grown
        return True

    def save(self, pages: Sequence[int]) -> dict[Hashable, list[Tensor]]:
        """A copy on the host of what these pages hold."""
        return {layer: [x[:, _places(pages)].cpu() for x in stored] for layer, stored in self.layers.items()}

    def restore(self, pages: Sequence[int], saved: dict[Hashable, list[Tensor]]) -> None:
        for layer, parts in saved.items():
            for whole, part in zip(self.layers[layer], parts, strict=True):
                whole[:, _places(pages)] = part.to(whole.device)

    def _allocate(self, like: Tensor, heads: int) -> Tensor:
        whole = like.new_empty(heads, (FIRST_PAGE + self.size) * PAGE, like.shape[-1])
        whole[:, : self._untouched * PAGE if whole.is_cpu else None] = 0
        return may_vary(whole, 1)

    def _tensors(self) -> Iterator[Tensor]:
        return chain.from_iterable(self.layers.values())


def gather_pages(stored: Tensor, table: Tensor, length: int | None) -> Tensor:
    """[Hkv, places, D] and page numbers [R, P] → [R, Hkv, length, D], by default of all P pages.

    With a `length`, a lone row of consecutive pages on the CPU is a view.
    """
    if length is not None and table.is_cpu and len(table) == 1:
        first, *others = table[0, : max(1, pages_for(length))].tolist()
        if others == list(range(first + 1, first + 1 + len(others))):
            return stored[None, :, first * PAGE : first * PAGE + length]
    pages = stored.unflatten(1, (-1, PAGE)).index_select(1, table.flatten())
    return pages.view(len(stored), len(table), -1, stored.shape[-1]).transpose(0, 1)[:, :, :length]


def _page_of(whole: Tensor, page: int) -> Tensor:
    return whole.narrow(1, page * PAGE, PAGE)


def _places(pages: Sequence[int]) -> Tensor:
    return (torch.tensor(pages, dtype=torch.int64)[:, None] * PAGE + torch.arange(PAGE)).flatten()
