"""The answers in a batch, and the blocks that a diffusion model cuts them into."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lit_dlm.data.batching.batch import Documents


class Answers(NamedTuple):
    """The runs of supervised tokens in a batch, A in all. A document of plain text is one answer."""

    document: Tensor  # [A]
    start: Tensor  # [A] position in the document
    end: Tensor  # [A]
    complete: Tensor  # [A] bool: it ends with a stop token, and was not cut off

    @classmethod
    def find(cls, documents: Documents, stop_token_ids: Sequence[int], *, skip_first_token: bool = False) -> "Answers":
        """The answers in these documents. With `skip_first_token`, a document's first token belongs to none."""
        begins_document = documents.positions == 0
        supervised = documents.supervised & ~begins_document if skip_first_token else documents.supervised
        continues = supervised & supervised.roll(1) & ~begins_document
        first = (supervised & ~continues).nonzero()[:, 0]
        last = (supervised & ~continues.roll(-1)).nonzero()[:, 0]
        return cls(
            document=documents.document_index[first],
            start=documents.positions[first],
            end=documents.positions[last] + 1,
            complete=torch.isin(documents.token_ids[last], torch.tensor(stop_token_ids, dtype=torch.int64)),
        )

    def blocks(self, block_size: int, *, from_answer_start: bool = False) -> "Blocks":
        """Every block that an answer touches, counted from the start of its document or of itself."""
        first = self.start if from_answer_start else self.start // block_size * block_size
        counts = (self.end - 1 - first) // block_size + 1
        answer = torch.repeat_interleave(counts)
        ordinal = torch.arange(len(answer)) - (counts.cumsum(0) - counts)[answer]
        return Blocks(
            document=self.document[answer],
            start=first[answer] + ordinal * block_size,
            width=torch.full_like(answer, block_size),
            answer_start=self.start[answer],
            answer_end=self.end[answer],
            filled=self.complete[answer],
        )


@dataclass(frozen=True)
class Blocks:
    """The M blocks that a batch's answers are cut into, each of which a diffusion model noises and predicts.

    Before its answer a block holds fixed text. After it come supervised EOS if `filled`, and otherwise positions that
    are neither known nor scored.
    """

    document: Tensor  # [M]
    start: Tensor  # [M] position in the document
    width: Tensor  # [M]
    answer_start: Tensor  # [M]
    answer_end: Tensor  # [M]
    filled: Tensor  # [M] bool

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, index: Tensor | slice) -> Self:
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))

    @property
    def max_width(self) -> int:
        return int(self.width.max()) if len(self) else 1

    @property
    def scored_start(self) -> Tensor:
        return torch.maximum(self.start, self.answer_start)

    @property
    def scored_end(self) -> Tensor:
        end = self.start + self.width
        return torch.where(self.filled, end, torch.minimum(end, self.answer_end))

    @property
    def scored_count(self) -> Tensor:
        return self.scored_end - self.scored_start

    def positions(self, width: int) -> Tensor:
        """[M, width]"""
        return self.start[:, None] + torch.arange(width)

    def scored(self, width: int) -> Tensor:
        """[M, width] bool"""
        positions = self.positions(width)
        return (positions >= self.scored_start[:, None]) & (positions < self.scored_end[:, None])

    def token_ids(self, documents: Documents, width: int) -> Tensor:
        """[M, width]. Past its end an answer repeats its last token, which is the EOS of the fill."""
        positions = self.positions(width).minimum(self.answer_end[:, None] - 1)
        return documents.token_ids[documents.starts[self.document, None] + positions]

    def for_likelihood(self) -> Self:
        """As a bound needs them: with no EOS fill to give the answer's length away."""
        return replace(self, filled=torch.zeros_like(self.filled))
