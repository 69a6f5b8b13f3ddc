"""The noisy copies that a batch needs: one for each answer and block."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from lit_dlm.data.answers import Answers


@dataclass(frozen=True)
class Blocks:
    """M noisy blocks. Before its answer a block holds fixed text. After it come supervised EOS if `filled`,
    and otherwise masks that are not scored."""

    document: Tensor  # [M]
    start: Tensor  # [M] position in the document
    width: Tensor  # [M]
    size: Tensor  # [M] the block size B that the masking's tilt is measured in
    answer_start: Tensor  # [M]
    answer_end: Tensor  # [M]
    filled: Tensor  # [M] bool
    noisy_prefix: Tensor  # [M] how many of the tokens before it the block sees in their noisy form

    @classmethod
    def on_grid(cls, answers: Answers, block_size: int, *, from_answer_start: bool = False) -> "Blocks":
        """Every block that an answer touches, counted from the start of its document or of itself."""
        first = answers.start if from_answer_start else answers.start // block_size * block_size
        counts = (answers.end - 1 - first) // block_size + 1
        answer = torch.repeat_interleave(counts)
        ordinal = torch.arange(len(answer)) - (counts.cumsum(0) - counts)[answer]
        width = torch.full_like(answer, block_size)
        return cls(
            document=answers.document[answer],
            start=first[answer] + ordinal * block_size,
            width=width,
            size=width,
            answer_start=answers.start[answer],
            answer_end=answers.end[answer],
            filled=answers.complete[answer],
            noisy_prefix=torch.zeros_like(answer),
        )

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, index: Tensor | slice) -> "Blocks":
        return Blocks(*(getattr(self, field.name)[index] for field in fields(self)))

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
        """[M, width] bool: the positions that may be masked and scored."""
        positions = self.positions(width)
        return (positions >= self.scored_start[:, None]) & (positions < self.scored_end[:, None])

    def for_likelihood(self) -> "Blocks":
        """As a bound needs them: after clean blocks, and with no EOS fill to give the answer's length away."""
        return replace(self, filled=torch.zeros_like(self.filled), noisy_prefix=torch.zeros_like(self.noisy_prefix))
