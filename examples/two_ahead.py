"""A method outside the package: a second head guesses the token after next, and the next pass checks the guess."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_dlm import Sampler
from lit_dlm.extending import (
    NO_DRAFT,
    Backbone,
    Batch,
    Chooser,
    Documents,
    Fraction,
    KVCache,
    LastingStepper,
    Layout,
    Method,
    Pass,
    Row,
    Segment,
    lay_out_segments,
    next_token_log_likelihoods,
    verify,
)


class GuessHead(nn.Linear):
    """Turns a hidden state into one that predicts the token after next."""

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden.float()).to(hidden.dtype)  # the backbone may decode in bf16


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
        self.head = GuessHead(width, width)
        if "guess_weight" in self.stored_settings:
            self.restore_own_weights()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        first, second = self._token_losses(batch.local)
        # Over the tokens of the whole step, so that neither ranks nor accumulation change the loss.
        return {"loss": (first.sum() + self.guess_weight * second.sum()) / max(1, len(batch.whole.next_token_targets))}

    def measures(self, batch: Batch) -> dict[str, Fraction]:
        first, second = self._token_losses(batch.local)
        return {"loss": (first.sum(), len(first)), "guess_loss": (second.sum(), len(second))}

    def stepper(self, sampler: Sampler) -> "TwoAheadStepper":
        return TwoAheadStepper(self.backbone, sampler, self.head)

    def log_likelihoods(self, context: list[int], continuations: list[list[int]], **options: Any) -> Tensor:
        return next_token_log_likelihoods(self.backbone, context, continuations)

    def _token_losses(self, documents: Documents) -> tuple[Tensor, Tensor]:
        targets = documents.next_token_targets
        later = targets[documents.positions[targets] >= 2]
        return self.launch(self._losses, documents.token_ids, Layout.causal(documents.positions), targets, later)

    def _losses(self, tokens: Tensor, layout: Layout, targets: Tensor, later: Tensor) -> tuple[Tensor, Tensor]:
        """Only tensor work, so `torch_compile` can make one graph of it."""
        hidden = self.backbone(tokens, layout)
        return (
            self.backbone.cross_entropy(hidden[targets - 1], tokens[targets]),
            self.backbone.cross_entropy(self.head(hidden[later - 2]), tokens[later]),
        )


class TwoAheadStepper(LastingStepper):
    """A step reads each row's last token and the guess at the next, which `row.state` holds."""

    scratch = 1  # the guess lies past the row's tokens
    is_left_to_right = True  # `verify` gives every token, so a request may have logprobs or a grammar

    def __init__(self, backbone: Backbone, sampler: Sampler, head: GuessHead) -> None:
        super().__init__(backbone, sampler)
        self.head = head

    def prefill_length(self, row: Row) -> int:
        return row.prompt_length - 1

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        # Any token will do as the first guess.
        segments = [Segment.block_causal(row.slot, row.cached, [row.tokens[-1], row.state or 0]) for row in rows]
        inputs, outputs = lay_out_segments(cache, segments), torch.arange(2 * len(rows)).view(-1, 2)
        chooser = self.chooser(rows)
        results = self.launch(self._check_and_guess, inputs, outputs, chooser, self.uniform(chooser, rows, 2))
        for row, (first, second, *guesses) in zip(rows, results.tolist(), strict=True):
            tokens = [first] if second == NO_DRAFT else [first, second]
            row.state = guesses[len(tokens) - 1]
            row.cached += len(tokens)  # a rejected guess's keys are left out, and written over
            row.count_pass("verify")
            row.extend(tokens, drafts=slice(-1))

    def _check_and_guess(self, inputs: Pass, outputs: Tensor, chooser: Chooser, uniform: Tensor) -> Tensor:
        """[rows, 4]: one or two new tokens, and the guess that follows each. This is what a CUDA graph records."""
        hidden = self.backbone(*inputs, outputs.flatten()).unflatten(0, outputs.shape)
        tokens = verify(chooser, self.backbone.logits(hidden), inputs.token_ids[outputs[:, 1:]], uniform)
        return torch.cat([tokens, self.backbone.logits(self.head(hidden)).argmax(-1)], dim=1)
