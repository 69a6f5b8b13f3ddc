"""Verifying a tree of drafts in one pass (after DDTree, arXiv 2604.12989).

The model chooses a token after every node. A round keeps the path that those choices follow, and the choice that leaves
the tree. So it is lossless at any temperature, and needs no probabilities of the drafts.
"""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_dlm.backbone.kv.cache import KVCache, Pass
from lit_dlm.backbone.kv.paged import PagedCache
from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.transfer import int_tensor
from lit_dlm.engine.row import Row, unless_not_finite
from lit_dlm.engine.stepping.choosing import Chooser
from lit_dlm.engine.stepping.steered import SteeredChooser
from lit_dlm.engine.stepping.verify import NO_DRAFT, read_verified

Path = tuple[int, ...]  # the tokens from a row's last one to a node


class Tree:
    """The drafts after a row's last token, which is node 0.

    It is stored as a spine with chains that fork off it, so that a node sees two ranges of keys on any decoder.
    A fork off a chain repeats that chain's first nodes.
    """

    def __init__(self, row: Row, paths: Iterable[Path], most: int, *, may_fork: bool = True) -> None:
        """Takes `paths`, which come best first and each after its parent, while they fit into `most` nodes."""
        self.row, spine, size = row, list[int](), 0
        chains, tips = [(0, spine)], {Path(): spine}
        #: The size that the tree had once a path was in it.
        self.ranks: dict[Path, int] = {}
        for path in paths:
            if size == most:
                break
            if (chain := tips.pop(path[:-1], None)) is not None:
                chain.append(path[-1])
                size += 1
            elif may_fork and not row.steering:  # A grammar or a penalty follows one line of tokens.
                fork = next(depth for depth, token in enumerate(path) if spine[depth : depth + 1] != [token])
                if size + len(path) - fork > most:
                    continue
                chains.append((fork, chain := list(path[fork:])))
                size += len(chain)
            else:
                continue
            tips[path], self.ranks[path] = chain, size

        self.tokens, self.depths, self._nodes = [row.tokens[-1]], [0], {Path(): 0}
        self._forks = [(0, 0)]  # for each node: where its chain leaves the spine, and that chain's first node
        for fork, chain in chains:
            first = len(self.tokens)
            for count, token in enumerate(chain, 1):
                self._nodes.setdefault((*spine[:fork], *chain[:count]), len(self.tokens))
                self._forks.append((0, 0) if chain is spine else (fork, first))
                self.tokens.append(token)
                self.depths.append(fork + count)

    def follow(self, chosen: Sequence[int]) -> tuple[list[int], list[int]]:
        """The round's tokens, given the choice after each node, and the nodes that they were chosen after."""
        tokens, nodes = list[int](), list[int]()
        while (node := self._nodes.get(tuple(tokens))) is not None:
            nodes.append(node)
            tokens.append(chosen[node])
        return tokens, nodes

    @staticmethod
    def lay_out(cache: KVCache, trees: Sequence["Tree"]) -> Pass:
        """One pass over the trees, whose nodes are stored in order after each row's cache."""
        found = []
        for tree in trees:
            at = tree.row.cached
            for node, (token, depth, (fork, first)) in enumerate(
                zip(tree.tokens, tree.depths, tree._forks, strict=True)
            ):
                ranges = (0, at + fork + 1, at + first, at + node + 1) if first else (0, at + node + 1, 0, 0)
                found.append([token, at + node, at + depth, at + fork + 1, *ranges])
        table = int_tensor(found)
        token_ids, write_index, positions, second_positions = table[:, :4].T.contiguous()
        slots, widths = [tree.row.slot for tree in trees], [len(tree.tokens) for tree in trees]
        layout = Layout(positions, table[:, 4:], second_positions)
        return Pass(token_ids, cache.lay_out(layout, write_index, slots, widths))

    @staticmethod
    def choose(chooser: Chooser, logits: Tensor, drafts: Tensor, uniform: Tensor) -> Tensor:
        """[R, n] the choice after each node, from logits [R, n, V], drafts [R, n − 1] and uniform numbers [R, n].

        `drafts` are the nodes of the rows that have steering, and otherwise NO_DRAFT.
        """
        if not isinstance(chooser, SteeredChooser):
            return unless_not_finite(chooser.choose(logits.flatten(0, 1), uniform.flatten()).view_as(uniform), logits)
        is_free = int_tensor([not row.steering for row in chooser.rows]).to(logits.device)[:, None]

        def until_rejected(plain: Chooser, adjusted: Tensor) -> Tensor:
            chosen = Tree.choose(plain, adjusted, drafts, uniform)
            is_reached = F.pad((chosen[:, :-1] == drafts).cumprod(-1), (1, 0), value=1)
            return chosen.where(torch.logical_or(is_reached, is_free), NO_DRAFT)

        return chooser.steer(until_rejected, logits, read_verified(drafts))

    @staticmethod
    def keep(cache: PagedCache, trees: Sequence["Tree"], paths: Sequence[list[int]]) -> None:
        """Move the keys of each tree's followed nodes to their positions, and count them as cached."""
        sources, places = list[int](), list[int]()
        for tree, nodes in zip(trees, paths, strict=True):
            row, moved = tree.row, [(node, depth) for depth, node in enumerate(nodes) if node != depth]
            sources += cache.claim(row.slot, [row.cached + node for node, _ in moved])
            places += cache.claim(row.slot, [row.cached + depth for _, depth in moved])
            row.cached += len(nodes)
        if sources:
            cache.pool.move(int_tensor(sources), int_tensor(places))
