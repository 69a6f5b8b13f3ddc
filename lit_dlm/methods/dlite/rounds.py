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


class Examples(NamedTuple):
    """A batch's rounds, as the device needs them."""

    token_ids: Tensor  # [N]
    positions: Tensor  # [N]
    anchors: Tensor  # [A]
    before: Tensor  # [A, K] the index of the token before each label
    cells: Tensor  # [n] where there is a label, among the A · K
    weights: Tensor  # [n]
    history: tuple[Tensor, Tensor] | None  # with branches: the indices [M] of the keys, and the anchors' [A] among them

    @classmethod
    def of(cls, documents: Documents, rounds: Rounds, window: int = 0) -> "Examples":
        """`window` is the longest history of the networks that will read them."""
        history = None
        if window and documents.shared is not None:
            # A query has one range for its history, so each branch gets a copy of the keys that it can reach.
            indices, lengths = documents.with_history(window)
            copied = (lengths - documents.lengths).cumsum(0)
            history = indices, rounds.anchors + copied[documents.document_index[rounds.anchors]]
        weights = rounds.weights.flatten()
        cells, before = weights.nonzero()[:, 0], rounds.before_each_label()
        return cls(documents.token_ids, documents.positions, rounds.anchors, before, cells, weights[cells], history)

    def thinned(self, window: int) -> tuple[Tensor, "Examples"]:
        """Which [N] tokens the rounds read, and the same rounds among those alone. Each window stays in one piece."""
        keys, anchors = self.history or (torch.arange(len(self.token_ids)), self.anchors)
        starts = anchors - self.positions[self.anchors].clamp(max=max(1, window))
        opened = starts.bincount(minlength=len(keys) + 1) - (anchors + 1).bincount(minlength=len(keys) + 1)
        is_seen, is_read = opened.cumsum(0)[:-1] > 0, torch.zeros_like(self.token_ids, dtype=torch.bool)
        is_read[torch.cat([keys[is_seen], self.before.flatten()])] = is_read[0] = True
        place = is_read.cumsum(0) - 1
        return is_read, self._replace(
            token_ids=self.token_ids[is_read],
            positions=self.positions[is_read],
            anchors=place[self.anchors],
            before=place[self.before],
            history=self.history and (place[keys[is_seen]], is_seen.cumsum(0)[anchors] - 1),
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
