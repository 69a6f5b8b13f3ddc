"""Finding the pages that hold a prompt's beginning, whichever request wrote them."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

from lit_dlm.backbone.kv.pages import PAGE, PagePool

_TOKENS = attrgetter("tokens")


@dataclass(eq=False)
class _Node:
    tokens: tuple[int, ...]
    page: int
    children: list["_Node"] = field(default_factory=list)  # sorted, so that the best match is a neighbour


class PrefixCache:
    """A tree of pages, each known by its tokens and the page before it. The pool evicts the least recently used.

    Keys depend on their whole run of `granularity` tokens. Where one crosses a page's end, the rest of it counts
    among that page's tokens too.
    """

    def __init__(self, pool: PagePool, granularity: int) -> None:
        self._pool, self._granularity, self._roots = pool, granularity, list[_Node]()

    def match(self, tokens: Sequence[int]) -> tuple[int, list[int]]:
        """How many of the first tokens are cached, and the pages that hold them."""
        siblings, pages, length = self._roots, list[int](), 0
        while length < len(tokens):
            wanted = tuple(tokens[length : self._end_of_page(length)])
            node, common = _nearest(siblings, wanted)
            if node is None:
                break
            pages.append(node.page)
            if length + common < self._end_of_page(length):
                return length + min(common, PAGE), pages
            siblings, length = node.children, length + PAGE
        return length, pages

    def share(self, pages: Sequence[int], length: int) -> list[int]:
        """A row's pages for `length` matched tokens: the full ones themselves, and a copy of the last."""
        own = list(pages[: length // PAGE])
        for page in own:
            self._pool.hold(page)
        if length % PAGE:
            self._pool.touch(pages[len(own)])
            own.append(self._pool.copy(pages[len(own)], length % PAGE))
        return own

    def add(self, tokens: Sequence[int], pages: Sequence[int]) -> None:
        """Offer the keys of `tokens`, which a row holds in `pages`, to other requests."""
        siblings, length = self._roots, len(tokens) - len(tokens) % self._granularity
        for start, page in zip(range(0, length, PAGE), pages, strict=False):
            own = tuple(tokens[start : min(length, self._end_of_page(start))])
            node, common = _nearest(siblings, own)
            if node is not None and common == len(own):
                self._pool.touch(node.page)
            elif self._pool.sealed(page) > len(own):
                return  # other rows rely on more of this page
            else:
                node = _Node(own, page)
                self._pool.seal(page, min(len(own), PAGE), forget=partial(siblings.remove, node))
                insort(siblings, node, key=_TOKENS)
            siblings = node.children

    def _end_of_page(self, start: int) -> int:
        return start + PAGE + -(start + PAGE) % self._granularity


def _nearest(nodes: list[_Node], tokens: tuple[int, ...]) -> tuple[_Node | None, int]:
    """The node that begins with the most of these tokens, and how many those are."""
    at, best, most = bisect_left(nodes, tokens, key=_TOKENS), None, 0
    for node in nodes[max(0, at - 1) : at + 1]:
        if (common := common_length(node.tokens, tokens)) > most:
            best, most = node, common
    return best, most


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    if first == second:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
