"""The tokenised sources of `data.train`, taken together."""

import logging
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from lit_dlm.data.batching.batch import Documents
from lit_dlm.data.batching.examples import Examples
from lit_dlm.data.batching.mixture import Mixture
from lit_dlm.data.token_cache.corpus import Corpus

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 1 << 26
EXAMPLES_PER_PIECE = 1024


class TrainingData:
    def __init__(self, names: Sequence[str], corpora: Sequence[Corpus], shares: Sequence[Fraction]) -> None:
        self._names, self._corpora, self._shares = names, corpora, shares
        self.examples = Examples([shard for corpus in corpora for shard in corpus.shards])
        self._unseeded = self.mixture(0)  # for all that must be the same in every run

    def mixture(self, seed: int) -> Mixture:
        examples, tokens = zip(*((corpus.examples, corpus.tokens) for corpus in self._corpora), strict=True)
        return Mixture(self._shares, examples, tokens, seed)

    def steps_for(self, tokens: int, batch_size: int) -> int:
        return max(1, round(tokens / (batch_size * self._unseeded.tokens_per_example)))

    def digest(self) -> bytes:
        parts = [(str(share), len(corpus.shards)) for share, corpus in zip(self._shares, self._corpora, strict=True)]
        return self.examples.digest() + (repr(parts).encode() if len(parts) > 1 else b"")

    def held_out(self, at_most: int) -> Examples:
        """Of a mixture, each source's share of `at_most` examples, as far as it has them."""
        shards = [corpus.held_out for corpus in self._corpora if corpus.held_out]
        if len(shards) == 1:
            return Examples(shards)
        wanted = [math.ceil(share * at_most) for share in self._unseeded.example_shares]
        return Examples(shards, [min(count, shard.examples) for count, shard in zip(wanted, shards, strict=True)])

    def sample(self) -> Iterator[Documents]:
        """One source whole, if it is small. Otherwise examples as training draws them, but under a fixed seed."""
        count = min(len(self.examples), math.ceil(SAMPLE_TOKENS / self._unseeded.tokens_per_example))
        if len(self._corpora) == 1 and count == len(self.examples):
            chosen = np.arange(count)
        else:
            log.info(f"Statistics of the training data come from a fixed sample of {count:,} examples.")
            chosen = np.sort(self._unseeded.step(0, count))
        for first in range(0, count, EXAMPLES_PER_PIECE):
            yield self.examples.gather(chosen[first : first + EXAMPLES_PER_PIECE])[0]

    def announce(self, batch_size: int, budget_steps: int | None) -> None:
        parts = zip(self._names, self._corpora, self._shares, self._unseeded.example_shares, strict=True)
        for name, corpus, share, example_share in parts:
            held = f"; {corpus.held_out.examples:,} more are held out for validation" if corpus.held_out else ""
            log.info(f"{name}: {describe(corpus)}{held}.")
            steps_per_epoch = float(corpus.examples / (example_share * batch_size))
            use = f"{name}: {float(share):.1%} of the training tokens"
            if budget_steps is None:
                if len(self._corpora) > 1:
                    log.info(f"{use}; it repeats every {steps_per_epoch:,.1f} steps.")
            elif (epochs := budget_steps / steps_per_epoch) > 1:
                log.info(f"{use}; it is smaller than that, and repeats for {epochs:,.2f} epochs.")
            else:
                log.info(f"{use}, which is {epochs:.2f} epochs of what was read.")
        if budget_steps is not None:
            per_step = float(batch_size * self._unseeded.tokens_per_example)
            log.info(f"data.token_budget comes to {budget_steps:,} steps of {per_step:,.0f} tokens.")


def describe(corpus: Corpus) -> str:
    shapes, extent = " and ".join(corpus.report.shapes), "in all" if corpus.complete else "from its start"
    return f"read as {shapes}, {corpus.examples:,} examples of {corpus.tokens:,} tokens {extent}"
