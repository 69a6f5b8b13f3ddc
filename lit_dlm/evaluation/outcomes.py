"""What came of one question, and the figures that many of them add up to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from lit_dlm.data.questions import Question
from lit_dlm.engine.results import Generation, Prediction
from lit_dlm.evaluation.grading import is_correct
from lit_dlm.evaluation.metrics import Fraction, Ratios, Sums, add_up, perplexity
from lit_dlm.evaluation.statistics import pass_at

#: In front of the measures of a model's autoregressive mode.
PLAIN = "plain/"


@dataclass(frozen=True)
class Replay(Prediction):
    turns: list[Generation]
    turns_left_out: int  # because the conversation had outgrown the model's context


@dataclass(frozen=True)
class Failure(Prediction):
    error: str


Answer = Generation | Replay | Failure


@dataclass(frozen=True)
class Outcome:
    answers: Sequence[Answer]  # one for each sample
    sums: Sums = field(default_factory=dict)
    correct: Sequence[bool] = ()  # of each answer, if the question says what is right

    @classmethod
    def graded(cls, question: Question, samples: Sequence[Generation], seconds: float) -> "Outcome":
        count, quality = len(samples), dict[str, Fraction]()
        correct = [verdict for sample in samples if (verdict := _grade(question, sample.text)) is not None]
        if correct:
            quality["accuracy"] = sum(correct) / count, 1
            for k in sorted({2**power for power in range(count.bit_length())} | {count}) if count > 1 else ():
                quality[f"pass@{k}"] = pass_at(k, count, sum(correct)), 1
        if count > 1:
            quality["repeated"] = count - len({sample.text for sample in samples}), count - 1
        return cls(samples, add_up([quality, *(costs(sample, seconds / count) for sample in samples)]), correct)


def costs(generation: Generation, seconds: float) -> dict[str, Fraction]:
    stats = generation.stats
    fractions: dict[str, Fraction] = {
        "tpf": (stats.new_tokens, stats.forwards),
        "tokens_per_second": (stats.new_tokens, seconds),
        "first_token_ms": (1000 * stats.time_to_first_token, 1),
        "new_tokens": (stats.new_tokens, 1),
        "passes": (stats.forwards, 1),
        "cut_off": (generation.finish_reason == "length", 1),
    }
    for source, record in stats.speculation.items():
        fractions[f"{source}/tau"] = record.tokens, record.rounds
        fractions[f"{source}/draft_ms"] = 1000 * record.draft_time, record.rounds
        fractions[f"{source}/verify_ms"] = 1000 * record.verify_time, record.rounds
        for position, counts in enumerate(zip(record.accepted, record.proposed, strict=True), 1):
            fractions[f"{source}/accepted_at_{position}"] = counts
    return fractions


def figures(examples: Iterable[Mapping[str, Fraction]]) -> dict[str, float]:
    """Each measure over all the examples that have it, and what follows from those."""
    totals, ratios = add_up(examples), Ratios()
    ratios.update(totals)
    found = ratios.compute()
    by_source = {name.removesuffix("/tau"): float(totals[name][0]) for name in found if name.endswith("/tau")}
    if len(by_source) > 1:
        found |= {f"{source}/share": tokens / sum(by_source.values()) for source, tokens in by_source.items()}
    for name, value in found.copy().items():
        if name.startswith(PLAIN) and (ours := name.removeprefix(PLAIN)) in found:
            found[ours.replace("tokens_per_second", "speed_up")] = found[ours] / value
    for name, derived in (("loss", "perplexity"), ("bound", "perplexity_bound")):
        if name in found:
            found[derived] = perplexity(found[name])
    if "turns_left_out" in totals:
        found["turns_left_out"] = totals["turns_left_out"][0]
    return {name: value for name, value in found.items() if not name.startswith(PLAIN)}


def _grade(question: Question, text: str) -> bool | None:
    if question.pattern is not None:
        return bool(question.pattern.fullmatch(text.strip()))
    return None if question.reference is None else is_correct(text, question.reference, question.choices)
