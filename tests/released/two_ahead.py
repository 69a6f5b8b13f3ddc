"""A method outside the package: a second head guesses the token after next, and the next pass checks the guess."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lit_dlm import Sampler, UserError
from lit_dlm.extending import (
    Batch,
    Documents,
    KVCache,
    Layout,
    Method,
    Row,
    Segment,
    Stepper,
    lay_out_segments,
    next_token_log_likelihoods,
)


class TwoAhead(Method):
    """Next-token prediction with up to two tokens a pass."""

    def __init__(
        self, backbone: str, *, guess_weight: float = 1.0, sampler: Sampler = Sampler(), **kwargs: Any
    ) -> None:
        """
        Args:
            guess_weight: The weight of the second head's loss.
            sampler: How to decode.
        """
        super().__init__(backbone, **kwargs)
        self.guess_weight, self.sampler = guess_weight, sampler  # each argument under its own name, to be saved
        width = self.backbone.token_embeddings.shape[1]
        self.head = nn.Linear(width, width)
        if "guess_weight" in self.stored_settings:
            self.restore_own_weights()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        first, second = self._losses(batch.local)
        # Over the tokens of the whole step, so that neither ranks nor accumulation change the loss.
        return {"loss": (first.sum() + self.guess_weight * second.sum()) / max(1, len(batch.whole.next_token_targets))}

    def measures(self, batch: Batch) -> dict[str, Any]:
        first, second = self._losses(batch.local)
        return {"loss": (first.sum(), len(first)), "guess_loss": (second.sum(), len(second))}

    def stepper(self, sampler: Sampler) -> Stepper:
        if sampler.temperature:
            raise UserError("TwoAhead decodes greedily: set temperature to 0.")
        return TwoAheadStepper(self, sampler)

    def log_likelihoods(self, context: list[int], continuations: list[list[int]], **options: Any) -> Tensor:
        return next_token_log_likelihoods(self.backbone, context, continuations)

    def guess(self, hidden: Tensor) -> Tensor:
        return self.head(hidden.float()).to(hidden.dtype)  # the backbone may decode in bf16

    def _losses(self, documents: Documents) -> tuple[Tensor, Tensor]:
        tokens, targets = documents.token_ids, documents.next_token_targets
        later = targets[documents.positions[targets] >= 2]
        hidden = self.backbone(tokens, Layout.causal(documents.positions))
        return (
            self.backbone.cross_entropy(hidden[targets - 1], tokens[targets]),
            self.backbone.cross_entropy(self.guess(hidden[later - 2]), tokens[later]),
        )


class TwoAheadStepper(Stepper):
    """A step reads each row's last token and the guess at the next, which `row.state` holds."""

    scratch = 1  # the guess may lie past the row's limit

    def __init__(self, model: TwoAhead, sampler: Sampler) -> None:
        super().__init__(model.backbone, sampler)
        self.model = model

    def prefill_length(self, row: Row) -> int:
        return row.prompt_length - 1

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        guesses = [row.state or 0 for row in rows]  # any token will do for the first
        segments = [
            Segment.block_causal(row.slot, row.cached, [row.tokens[-1], guess])
            for row, guess in zip(rows, guesses, strict=True)
        ]
        hidden = self.backbone(*lay_out_segments(cache, segments))
        best, guessed = (
            self.backbone.logits(states).argmax(-1).view(-1, 2).tolist()
            for states in (hidden, self.model.guess(hidden))
        )
        for row, guess, tokens, next_guesses in zip(rows, guesses, best, guessed, strict=True):
            count = 2 if tokens[0] == guess else 1
            row.state = next_guesses[count - 1]
            row.cached += count  # a wrong guess's keys are left out, and written over
            row.count_pass("verify")
            row.extend(tokens[:count], drafts=slice(-1))
