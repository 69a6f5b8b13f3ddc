"""What a method trains on: documents laid end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lit_dlm.backbone.layout import Layout
from lit_dlm.seeds import seeded_generator


@dataclass(frozen=True)
class Documents:
    """D documents of N tokens in all. Nothing attends from one to another, except that a branch sees its history.

    Only a method with `reads_branches` is given branches. One goes on from the first tokens of its trunk, which is
    the last document before it that is no branch. Its own first token is never supervised.
    """

    token_ids: Tensor  # [N] int64
    supervised: Tensor  # [N] bool: an assistant's tokens, or all of plain text
    lengths: Tensor  # [D] int64
    shared: Tensor | None = None  # [D] int64: how many of its trunk's tokens a branch follows; 0 for a trunk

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
        """[N] each token's place in its document. A branch counts on from its history."""
        origins = self.starts if self.shared is None else self.starts - self.shared
        return torch.arange(len(self.token_ids)) - origins[self.document_index]

    def causal_layout(self) -> Layout:
        """Each token sees its document up to itself, and any history that this branches off."""
        if self.shared is None:
            return Layout.causal(self.positions)
        index = self.document_index
        return Layout.branching(self.positions, self._trunk_starts(self.shared)[index], self.shared[index])

    def with_history(self, most: int) -> tuple[Tensor, Tensor]:
        """The indices of the documents' tokens, each branch's after the last `most` of its history; and the lengths."""
        shared = torch.zeros_like(self.lengths) if self.shared is None else self.shared
        kept = shared.clamp(max=most)
        firsts = torch.stack([self._trunk_starts(shared) + shared - kept, self.starts], dim=1).flatten()
        sizes = torch.stack([kept, self.lengths], dim=1).flatten()
        shifts = (firsts - (sizes.cumsum(0) - sizes)).repeat_interleave(sizes)
        return torch.arange(len(shifts)) + shifts, kept + self.lengths

    def apart(self) -> "Documents":
        """With a copy of its history before each branch."""
        if self.shared is None:
            return self
        indices, lengths = self.with_history(len(self.token_ids))
        is_own = self.document_index[indices] == torch.repeat_interleave(lengths)
        return Documents(self.token_ids[indices], self.supervised[indices] & is_own, lengths)

    def _trunk_starts(self, shared: Tensor) -> Tensor:
        return (self.starts * (shared == 0)).cummax(0).values

    @cached_property
    def next_token_targets(self) -> Tensor:
        """The indices of the supervised tokens that have a token before them."""
        return (self.supervised & (self.positions > 0)).nonzero()[:, 0]

    def count_supervised(self, vocab_size: int) -> Tensor:
        """[V] how often each token is supervised."""
        return self.token_ids[self.supervised].bincount(minlength=vocab_size)

    def select(self, documents: range) -> "Documents":
        """A run of consecutive documents, in which any branch has its trunk."""
        lengths = self.lengths[documents.start : documents.stop]
        first = int(self.lengths[: documents.start].sum())
        tokens = slice(first, first + int(lengths.sum()))
        shared = None if self.shared is None else self.shared[documents.start : documents.stop]
        return Documents(self.token_ids[tokens], self.supervised[tokens], lengths, shared)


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
