"""The drafting rounds that a batch is trained on."""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_dlm.data.batching.batch import Documents

DECAY = 4.0


class Rounds(NamedTuple):
    anchors: Tensor  # [A] indices of tokens
    weights: Tensor  # [A, K] exp(−(i − 1)/4), and 0 from the first label that is not supervised

    def before_each_label(self) -> Tensor:
        """[A, K] the indices a … a + K − 1. Where there is no label, the anchor's."""
        return self.anchors[:, None] + torch.arange(self.weights.shape[1]) * (self.weights > 0)


class Totals(NamedTuple):
    """Of a whole step, and at least 1."""

    weight: float
    rounds: int


class Wanted(NamedTuple):
    """Of which tokens [N] the target's states are needed."""

    in_rounds: Tensor  # all tapped layers: just before an anchor or a label
    in_windows: Tensor  # only the layers that history reads


class Windows(NamedTuple):
    """The rounds' history. Each window is one range of the keys, up to its anchor."""

    positions: Tensor  # [S] of the tokens that history reads
    keys: Tensor | None  # with branches: [M] indices of those. Without, each token is one key
    anchors: Tensor  # [A] among the keys


class Examples(NamedTuple):
    """A batch's rounds, as the device needs them."""

    token_ids: Tensor  # [N]
    positions: Tensor  # [N]
    anchors: Tensor  # [A]
    before: Tensor  # [A, K] the index of the token before each label
    cells: Tensor  # [n] where there is a label, among the A · K
    weights: Tensor  # [n]
    windows: Windows

    @classmethod
    def of(cls, documents: Documents, rounds: Rounds, window: int = 0) -> "Examples":
        """`window` is the longest history of the networks that will read them."""
        windows = Windows(documents.positions, None, rounds.anchors)
        if window and documents.shared is not None:
            # A query has one range for its history, so each branch gets a copy of the keys that it can reach.
            indices, lengths = documents.with_history(window)
            copied = (lengths - documents.lengths).cumsum(0)
            anchors = rounds.anchors + copied[documents.document_index[rounds.anchors]]
            windows = Windows(documents.positions, indices, anchors)
        weights = rounds.weights.flatten()
        cells, before = weights.nonzero()[:, 0], rounds.before_each_label()
        return cls(documents.token_ids, documents.positions, rounds.anchors, before, cells, weights[cells], windows)

    def thinned(self, window: int) -> tuple[Wanted, "Examples"]:
        """The tokens that the rounds read, and the same rounds among those alone."""
        positions, copies, anchors = self.windows
        keys = torch.arange(len(positions)) if copies is None else copies
        starts = anchors - self.positions[self.anchors].clamp(max=window)
        opened = starts.bincount(minlength=len(keys) + 1) - (anchors + 1).bincount(minlength=len(keys) + 1)
        is_seen = opened.cumsum(0)[:-1] > 0
        is_seen[0] = True  # so that a share without rounds has no empty tensors
        in_rounds, in_windows = torch.zeros(2, len(positions), dtype=torch.bool)
        in_rounds[torch.cat([self.anchors - 1, self.before.flatten()])] = in_rounds[0] = True
        in_windows[keys[is_seen]] = True
        place = in_rounds.cumsum(0) - 1
        seen_copies = None if copies is None else in_windows.cumsum(0)[copies[is_seen]] - 1
        return Wanted(in_rounds, in_windows), self._replace(
            token_ids=self.token_ids[in_rounds],
            positions=self.positions[in_rounds],
            anchors=place[self.anchors],
            before=place[self.before],
            windows=Windows(positions[in_windows], seen_copies, is_seen.cumsum(0)[anchors] - 1),
        )


def possible_anchors(documents: Documents) -> Tensor:
    """Supervised tokens with a token before them and a supervised one after."""
    is_target = documents.supervised & (documents.positions > 0)
    return (is_target[:-1] & is_target[1:]).nonzero()[:, 0]


def draw_rounds(documents: Documents, draft_length: int, most: int, generator: torch.Generator) -> Rounds:
    """Up to `most` random anchors in each document."""
    candidates = possible_anchors(documents)
    document = documents.document_index[candidates]
    shuffled = (document + torch.rand(len(candidates), generator=generator, dtype=torch.float64)).argsort()
    rank = torch.arange(len(candidates)) - torch.searchsorted(document, document)
    anchors = candidates[shuffled[rank < most]].sort().values
    is_target = torch.cat(
        [documents.supervised & (documents.positions > 0), torch.zeros(draft_length, dtype=torch.bool)]
    )
    labelled = is_target[anchors[:, None] + torch.arange(1, draft_length + 1)].cumprod(-1)
    return Rounds(anchors, labelled * torch.exp(-torch.arange(draft_length) / DECAY))
