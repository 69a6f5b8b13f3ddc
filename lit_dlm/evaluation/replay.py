"""Playing conversations back turn by turn, on a cache that lasts from one turn to the next."""

from dataclasses import dataclass
from typing import Any

import torch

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

    def __init__(self, loop: Loop, baseline: Loop | None, *, seed: int) -> None:
        self._loop, self._baseline, self._seed, self._left_out, self._turns = loop, baseline, seed, 0, 0
        self._ratios, self._baseline_ratios = Ratios(torch.device("cpu")), Ratios(torch.device("cpu"))

    def answer(self, question: Question) -> Replay:
        history: list[Any] = []
        answers = []
        for turn in question.turns:
            history += turn.messages
            prompt = self._loop.codec.encode_prompt(history, turn.tools)
            if len(prompt) >= self._loop.stepper.backbone.context_length:
                break
            requests = make_requests([prompt], derive_seed(self._seed, question.index))
            answer = self._run_both(requests)
            answers.append(answer)
            self._ratios.update(costs(answer, answer.stats.time_to_first_token + answer.stats.decode_time))
            self._ratios.update({"reused": (answer.stats.reused_tokens, len(prompt))})
            _record_speed(self._ratios, answer)
            history.append(turn.recorded or {"role": "assistant", "content": answer.text})
        left_out = len(question.turns) - len(answers)
        self._left_out += left_out
        return Replay(answers, left_out)

    def _run_both(self, requests: list[Request]) -> Generation:
        """Whoever meets a shape first pays for its kernels. So there is a warm-up, and the two take turns to start."""
        if self._baseline is None:
            return next(self._loop.run(requests))
        if not self._turns:
            next(self._baseline.run([Request(requests[0].token_ids[::-1][:WARM_UP_TOKENS], seed=0)]))
        self._turns += 1
        order = (self._loop, self._baseline) if self._turns % 2 else (self._baseline, self._loop)
        answers = {loop: next(loop.run(requests)) for loop in order}
        _record_speed(self._baseline_ratios, answers[self._baseline])
        return answers[self._loop]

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
