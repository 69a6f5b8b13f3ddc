"""One row's penalties, grammar and log-probabilities. They read tokens on the host, so no graph holds them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lit_dlm.backbone.transfer import int_tensor
from lit_dlm.engine.options import Options
from lit_dlm.engine.results import Logprob
from lit_dlm.errors import UserError, first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher


class SchemaError(UserError):
    """A grammar has proved too hard, or has no end."""


class Steering:
    def __init__(
        self, options: Options, prompt: Sequence[int], matcher: "LLMatcher | None", stops: Sequence[int]
    ) -> None:
        self._options, self._prompt, self._matcher = options, int_tensor(sorted(set(prompt))), matcher
        self._stops, self._matched = stops, 0  # of the answer's tokens
        #: One for each token that has been chosen, if they were asked for. A stop may have cut off the last few.
        self.logprobs: list[Logprob] | None = None if options.logprobs is None else []

    def adjust(self, logits: Tensor, answer: Sequence[int], drafts: Sequence[int]) -> None:
        """Change logits [1 + drafts, V] in place. The first are for the token after `answer`."""
        options = self._options
        if options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty:
            for place, own in enumerate(logits):
                self._penalise(own, int_tensor([*answer, *drafts[:place]]))
        if bias := options.logit_bias:
            logits[:, list(bias)] += logits.new_tensor(list(bias.values()))
        if self._matcher is not None and not (answer and answer[-1] in self._stops):
            self._mask(self._matcher, logits, answer, drafts)

    def record(self, logits: Tensor, tokens: Sequence[int]) -> None:
        """Of the model's own distribution, before any adjustment or temperature."""
        if self.logprobs is None or not tokens:
            return
        scores = logits[: len(tokens)].float().log_softmax(-1)
        top = scores.topk(min(self._options.logprobs or 0, scores.shape[1]))
        chosen = scores[range(len(tokens)), list(tokens)].tolist()
        for token, score, ids, values in zip(tokens, chosen, top.indices.tolist(), top.values.tolist(), strict=True):
            self.logprobs.append(Logprob(token, score, dict(zip(ids, values, strict=True))))

    def _penalise(self, logits: Tensor, answer: Tensor) -> None:
        options, device = self._options, logits.device
        if (penalty := options.repetition_penalty) != 1:
            seen = torch.cat([self._prompt, answer]).to(device)
            logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        said, counts = answer.unique(return_counts=True)
        logits[said.to(device)] -= (options.presence_penalty + options.frequency_penalty * counts).to(logits)

    def _mask(self, matcher: "LLMatcher", logits: Tensor, answer: Sequence[int], drafts: Sequence[int]) -> None:
        """A draft that the grammar forbids gets probability 0, so the logits after it are never used."""
        matcher.consume_tokens(list(answer[self._matched :]))
        self._matched, masks = len(answer), list[bytes]()
        ahead = matcher.deep_copy() if drafts else matcher
        for draft in [*drafts, None]:
            masks.append(ahead.compute_logit_bias())
            if ahead.is_error():
                raise SchemaError(
                    f"The answer cannot be held to its schema: {first_line(Exception(ahead.get_error()))}"
                )
            if draft is None or draft in self._stops or not masks[-1][draft] or not ahead.consume_token(draft):
                break
        forbidden = np.frombuffer(b"".join(masks), np.uint8).reshape(len(masks), -1)[:, : logits.shape[1]] == 0
        logits[: len(masks)].masked_fill_(torch.from_numpy(forbidden).to(logits.device), -torch.inf)
