"""Answering a data set's questions, and the figures that come of it."""

import time
from collections.abc import Sequence

from lit_dlm import ranks
from lit_dlm.data.questions import Question
from lit_dlm.decoding.loop import Loop
from lit_dlm.decoding.results import Generation
from lit_dlm.decoding.row import make_requests
from lit_dlm.evaluation.answers import is_correct
from lit_dlm.evaluation.metrics import Fraction, Ratios

BATCHES_AT_A_TIME = 4  # more would even out the ranks' times further, but a kill would lose more


class Answering:
    """Lightning asks for one answer at a time, while the loop works ahead on a full batch.

    The ranks take the questions in turn, and each of them learns all the answers.
    """

    def __init__(self, loop: Loop, questions: Sequence[Question], *, seed: int, skip: int = 0) -> None:
        requests = make_requests([question.token_ids for question in questions], seed)
        own = loop.run(requests[skip + ranks.rank() :: ranks.count()])
        answers = ranks.interleave(own, BATCHES_AT_A_TIME * loop.cache.slots)
        self._answers = zip(questions[skip:], answers, strict=True)
        self._ratios = Ratios()

    def answer(self, question: Question) -> Generation:
        started = time.perf_counter()
        expected, generation = next(self._answers)
        seconds = time.perf_counter() - started
        assert expected.index == question.index
        if question.pattern is not None:
            self._ratios.update({"accuracy": (bool(question.pattern.fullmatch(generation.text.strip())), 1)})
        elif question.reference is not None:
            self._ratios.update({"accuracy": (is_correct(generation.text, question.reference), 1)})
        self._ratios.update(costs(generation, seconds))
        return generation

    def figures(self) -> dict[str, float]:
        return self._ratios.compute()


def costs(generation: Generation, seconds: float) -> dict[str, Fraction]:
    stats = generation.stats
    fractions: dict[str, Fraction] = {
        "tpf": (stats.new_tokens, stats.forwards),
        "tokens_per_second": (stats.new_tokens, seconds),
        "new_tokens": (stats.new_tokens, 1),
        "cut_off": (generation.finish_reason == "length", 1),
    }
    for source, record in stats.speculation.items():
        fractions[f"{source}/tau"] = record.tokens, record.rounds
        fractions[f"{source}/draft_ms"] = 1000 * record.draft_time, record.rounds
        fractions[f"{source}/verify_ms"] = 1000 * record.verify_time, record.rounds
        for position, counts in enumerate(zip(record.accepted, record.proposed, strict=True), 1):
            fractions[f"{source}/accepted_at_{position}"] = counts
    return fractions
