"""Choosing tokens in a pass in which some rows have penalties, a grammar or log-probabilities."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from lit_dlm.backbone.transfer import map_tensors, upload
from lit_dlm.engine.row import Row
from lit_dlm.engine.stepping.choosing import Chooser


class SteeredChooser:
    """It serves one step, and each `choose` or `verify` in that step goes on from the tokens of the one before."""

    def __init__(self, plain: Chooser, rows: Sequence[Row]) -> None:
        self._plain, self.rows = plain, rows
        self._answers = {index: row.tokens[row.prompt_length :] for index, row in enumerate(rows) if row.steering}

    @property
    def is_greedy(self) -> bool:
        return self._plain.is_greedy

    def probabilities(self, logits: Tensor) -> Tensor:
        """For drafting. A draft needs no steering, because it is verified."""
        return self._on_device_of(logits).probabilities(logits)

    def choose(self, logits: Tensor, uniform: Tensor) -> Tensor:
        def pick(plain: Chooser, adjusted: Tensor) -> Tensor:
            return plain.choose(adjusted[:, 0], uniform)[:, None]

        return self.steer(pick, logits[:, None], [[]] * len(logits))[:, 0]

    def steer(self, pick: Callable[[Chooser, Tensor], Tensor], logits: Tensor, drafts: list[list[int]]) -> Tensor:
        """What `pick` makes of logits [R, n, V] once they are adjusted: tokens [R, n], negative where there is none."""
        adjusted = logits.clone()
        for index, answer in self._answers.items():
            row, own = self.rows[index], drafts[index]
            assert row.steering is not None
            try:
                row.steering.adjust(adjusted[index, : len(own) + 1], answer, own)
            except Exception as error:  # It ends this row, and no other.
                row.error, adjusted[index] = error, logits[index]
        picked = pick(self._on_device_of(logits), adjusted)
        for index, tokens in enumerate(picked.tolist()):
            if steering := self.rows[index].steering:
                self._answers[index] += (tokens := [token for token in tokens if token >= 0])
                steering.record(logits[index], tokens)
        return picked

    def _on_device_of(self, logits: Tensor) -> Chooser:
        return map_tensors(partial(upload, device=logits.device), self._plain)
