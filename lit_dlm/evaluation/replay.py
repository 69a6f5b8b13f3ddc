"""Playing conversations back turn by turn, on a cache that lasts from one turn to the next."""

from collections.abc import Iterator, Sequence
from typing import Any

from lit_dlm import ranks
from lit_dlm.data.questions import Question
from lit_dlm.engine.engine import Engine
from lit_dlm.engine.results import Generation
from lit_dlm.engine.row import Request, make_requests
from lit_dlm.errors import UserError
from lit_dlm.evaluation.metrics import Fraction, add_up
from lit_dlm.evaluation.outcomes import PLAIN, Failure, Outcome, Replay, costs
from lit_dlm.seeds import derive_seed
from lit_dlm_kernels.sizes import power_of_two

SHORTEST_CONTEXT = 256
WARM_UP_TOKENS = 64


class Replaying:
    """`baseline`, if there is one, answers every turn too, for the speed-up at each length of context."""

    def __init__(self, engine: Engine, baseline: Engine | None, *, seed: int) -> None:
        self._engine, self._baseline, self._seed, self._turns = engine, baseline, seed, 0
        self._context_length = engine.stepper.backbone.context_length

    def answer(self, questions: Sequence[Question]) -> Iterator[Outcome]:
        return ranks.interleave(map(self._play, questions[ranks.rank() :: ranks.count()]), 1)

    def _play(self, question: Question) -> Outcome:
        if question.error:
            return Outcome([Failure(question.error)])
        history: list[Any] = []
        answers, parts = [], list[dict[str, Fraction]]()
        for number, turn in enumerate(question.turns, 1):
            history += turn.messages
            try:
                prompt = self._engine.codec.encode_prompt(history, turn.tools)
            except UserError as error:
                return Outcome([Failure(f"Conversation {question.index}, turn {number}: {error}")])
            if len(prompt) >= self._context_length:
                break
            ours, plain = self._run_both(make_requests([prompt], derive_seed(self._seed, question.index)))
            answers.append(ours)
            parts += [costs(ours, _seconds(ours)), {"reused": (ours.stats.reused_tokens, len(prompt))}, _speed(ours)]
            parts += [] if plain is None else [_speed(plain, PLAIN)]
            history.append(turn.recorded or {"role": "assistant", "content": ours.text})
        left_out = len(question.turns) - len(answers)
        return Outcome([Replay(answers, left_out)], add_up([*parts, {"turns_left_out": (left_out, 1)}]))

    def _run_both(self, requests: list[Request]) -> tuple[Generation, Generation | None]:
        """Whoever meets a shape first pays for its kernels. So there is a warm-up, and the two take turns to start."""
        if self._baseline is None:
            return next(self._engine.run(requests)), None
        if not self._turns:
            next(self._baseline.run([Request(requests[0].token_ids[::-1][:WARM_UP_TOKENS], seed=0)]))
        self._turns += 1
        order = (self._engine, self._baseline) if self._turns % 2 else (self._baseline, self._engine)
        answers = {engine: next(engine.run(requests)) for engine in order}
        return answers[self._engine], answers[self._baseline]


def _seconds(answer: Generation) -> float:
    return answer.stats.time_to_first_token + answer.stats.decode_time


def _speed(answer: Generation, prefix: str = "") -> dict[str, Fraction]:
    """Over the whole turn, by the power of two that its prompt fits into."""
    context = max(SHORTEST_CONTEXT, power_of_two(answer.stats.prompt_tokens))
    return {f"{prefix}context_{context}/tokens_per_second": (answer.stats.new_tokens, _seconds(answer))}
