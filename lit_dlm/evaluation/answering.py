"""Answering a data set's questions. The ranks take them in turn, and each of them learns all the outcomes."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice

from lit_dlm import ranks
from lit_dlm.data.questions import Question
from lit_dlm.engine.engine import Engine
from lit_dlm.engine.row import make_requests
from lit_dlm.evaluation.outcomes import Failure, Outcome

BATCHES_AT_A_TIME = 4  # more would even out the ranks' times further, but a kill would lose more


def answer(
    engine: Engine, questions: Sequence[Question], places: Sequence[int], *, seed: int, samples: int = 1
) -> Iterator[Outcome]:
    """Of the questions at these places. They come one at a time, while the engine works ahead on a full batch."""
    # Over all the questions, so that a sample does not depend on which are asked now.
    requests = make_requests([question.token_ids for question in questions] * samples, seed)
    mine = places[ranks.rank() :: ranks.count()]
    # A question's samples lie together, so that its prompt is read once.
    sound = [place for place in mine if not questions[place].error]
    generations = engine.run([request for place in sound for request in requests[place :: len(questions)]])

    def outcome(question: Question) -> Outcome:
        if question.error:
            return Outcome([Failure(question.error)])
        started = time.perf_counter()
        answers = list(islice(generations, samples))
        return Outcome.graded(question, answers, time.perf_counter() - started)

    at_a_time = max(1, BATCHES_AT_A_TIME * engine.batch_size // samples)
    return ranks.interleave((outcome(questions[place]) for place in mine), at_a_time)
