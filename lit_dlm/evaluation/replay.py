"""Playing conversations back turn by turn, on a cache that lasts from one turn to the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lit_dlm import ranks
from lit_dlm.backbone.cache import power_of_two
from lit_dlm.data.questions import Question
from lit_dlm.decoding.loop import Loop
from lit_dlm.decoding.results import Generation
from lit_dlm.decoding.row import Request, make_requests
from lit_dlm.evaluation.answering import costs
from lit_dlm.evaluation.metrics import Ratios
from lit_dlm.seeds import derive_seed

SHORTEST_CONTEXT = 256
WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class Replay:
    turns: list[Generation]
    turns_left_out: int  # because the conversation had outgrown the model's context


class Replaying:
    """`baseline`, if there is one, answers every turn too, for the speed-up at each length of context."""

    def __init__(self, loop: Loop, baseline: Loop | None, questions: Sequence[Question], *, seed: int) -> None:
        self._loop, self._baseline, self._seed, self._left_out, self._turns = loop, baseline, seed, 0, 0
        self._ratios, self._baseline_ratios = Ratios(), Ratios()
        self._played = ranks.interleave(map(self._play, questions[ranks.rank() :: ranks.count()]), 1)

    def answer(self, question: Question) -> Replay:
        played = next(self._played)
        for answer, baseline in played:
            self._ratios.update(costs(answer, answer.stats.time_to_first_token + answer.stats.decode_time))
            self._ratios.update({"reused": (answer.stats.reused_tokens, answer.stats.prompt_tokens)})
            _record_speed(self._ratios, answer)
            if baseline is not None:
                _record_speed(self._baseline_ratios, baseline)
        left_out = len(question.turns) - len(played)
        self._left_out += left_out
        return Replay([answer for answer, _ in played], left_out)

    def _play(self, question: Question) -> list[tuple[Generation, Generation | None]]:
        """Our answer and the baseline's to each turn that fits."""
        history: list[Any] = []
        played = []
        for turn in question.turns:
            history += turn.messages
            prompt = self._loop.codec.encode_prompt(history, turn.tools)
            if len(prompt) >= self._loop.stepper.backbone.context_length:
                break
            played.append(self._run_both(make_requests([prompt], derive_seed(self._seed, question.index))))
            history.append(turn.recorded or {"role": "assistant", "content": played[-1][0].text})
        return played

    def _run_both(self, requests: list[Request]) -> tuple[Generation, Generation | None]:
        """Whoever meets a shape first pays for its kernels. So there is a warm-up, and the two take turns to start."""
        if self._baseline is None:
            return next(self._loop.run(requests)), None
        if not self._turns:
            next(self._baseline.run([Request(requests[0].token_ids[::-1][:WARM_UP_TOKENS], seed=0)]))
        self._turns += 1
        order = (self._loop, self._baseline) if self._turns % 2 else (self._baseline, self._loop)
        answers = {loop: next(loop.run(requests)) for loop in order}
        return answers[self._loop], answers[self._baseline]

    def figures(self) -> dict[str, float]:
        figures = {**self._ratios.compute(), "turns_left_out": float(self._left_out)}
        for name, speed in self._baseline_ratios.compute().items():
            if name in figures:
                figures[name.replace("tokens_per_second", "speed_up")] = figures[name] / speed
        return figures


def _record_speed(ratios: Ratios, answer: Generation) -> None:
    """Over the whole turn, by the power of two that its prompt fits into."""
    stats = answer.stats
    context = max(SHORTEST_CONTEXT, power_of_two(stats.prompt_tokens))
    seconds = stats.time_to_first_token + stats.decode_time
    ratios.update({f"context_{context}/tokens_per_second": (stats.new_tokens, seconds)})
