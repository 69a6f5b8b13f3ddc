"""What a method trains on: documents laid end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lit_dlm.seeds import seeded_generator


@dataclass(frozen=True)
class Documents:
    """D documents of N tokens in all. Nothing attends from one to another."""

    token_ids: Tensor  # [N] int64
    supervised: Tensor  # [N] bool: an assistant's tokens, or all of plain text
    lengths: Tensor  # [D] int64

    @classmethod
    def from_lists(cls, token_ids: Sequence[Sequence[int]], supervised: Sequence[Sequence[bool]]) -> "Documents":
        return cls(
            torch.tensor([token for document in token_ids for token in document], dtype=torch.int64),
            torch.tensor([flag for document in supervised for flag in document], dtype=torch.bool),
            torch.tensor([len(document) for document in token_ids], dtype=torch.int64),
        )

    @classmethod
    def of_answer(cls, context: list[int], answer: list[int]) -> "Documents":
        return cls.from_lists([context + answer], [[False] * len(context) + [True] * len(answer)])

    @cached_property
    def starts(self) -> Tensor:
        """[D] where each document begins."""
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def document_index(self) -> Tensor:
        """[N] the document of each token."""
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def positions(self) -> Tensor:
        """[N] each token's place in its document."""
        return torch.arange(len(self.token_ids)) - self.starts[self.document_index]

    @cached_property
    def next_token_targets(self) -> Tensor:
        """The indices of the supervised tokens that have a token before them."""
        return (self.supervised & (self.positions > 0)).nonzero()[:, 0]

    def select(self, documents: range) -> "Documents":
        """A run of consecutive documents."""
        lengths = self.lengths[documents.start : documents.stop]
        first = int(self.lengths[: documents.start].sum())
        tokens = slice(first, first + int(lengths.sum()))
        return Documents(self.token_ids[tokens], self.supervised[tokens], lengths)


@dataclass(frozen=True)
class Batch:
    """One forward pass's share of an optimiser step. It stays on the host.

    Every share carries the whole step, which is only token ids. A method draws its noise and counts its
    denominators over `whole`, then runs the network on `local`. So the loss does not depend on how a step
    is split over ranks and accumulation, and no rank has to ask another for a count.
    """

    whole: Documents
    share: range  # of whole's documents; may be empty
    seed: int  # the same for every share of a step

    @cached_property
    def local(self) -> Documents:
        return self.whole.select(self.share)

    def owns(self, document_index: Tensor) -> Tensor:
        """Which of these documents of `whole` belong to this share."""
        return (document_index >= self.share.start) & (document_index < self.share.stop)

    def part_of(self, count: int) -> slice:
        """This share's part of `count` pieces of work that belong to no document."""
        documents = max(1, len(self.whole.lengths))
        return slice(count * self.share.start // documents, count * self.share.stop // documents)

    def generator(self, *purpose: int | str) -> torch.Generator:
        return seeded_generator(self.seed, *purpose)
