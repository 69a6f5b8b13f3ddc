"""What /metrics reports to Prometheus."""

from collections import Counter as Totals
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from lit_dlm.engine.engine import Load
from lit_dlm.engine.results import Stats

_COUNTERS = {
    "prompt_tokens": "Of finished answers' prompts.",
    "cached_tokens": "Of those, the ones that the prefix cache had.",
    "generated_tokens": "Of finished answers.",
    "forwards": "The passes that finished answers took part in.",
    "drafted_tokens": "Drafts that were verified.",
    "accepted_tokens": "Drafts that stood.",
}
_RATIOS = {
    "tokens_per_forward": ("generated_tokens", "forwards"),
    "acceptance_rate": ("accepted_tokens", "drafted_tokens"),
    "reuse_rate": ("cached_tokens", "prompt_tokens"),
}
_GAUGES = {
    "running": "Answers that are being decoded.",
    "waiting": "Answers in the queue.",
    "pages_held": "Pages of the cache that answers hold. All others are free or evictable.",
    "pages": "The size of the cache.",
}
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry, self._totals = CollectorRegistry(), Totals[str]()
        ProcessCollector(registry=self.registry)

        def make(kind: type, name: str, text: str, **more: object) -> Any:
            return kind(name, text, namespace="lit_dlm", registry=self.registry, **more)

        self._counters = {name: make(Counter, name, text) for name, text in _COUNTERS.items()}
        self._gauges = {name: make(Gauge, name, text) for name, text in _GAUGES.items()}
        self._ratios = {name: make(Gauge, name, f"{a} / {b}, since the start.") for name, (a, b) in _RATIOS.items()}
        self.answers: Counter = make(Counter, "answers", "By how they ended.", labelnames=["outcome"])
        self.first_token: Histogram = make(Histogram, "time_to_first_token_seconds", "From arrival.", buckets=_SECONDS)

    def count(self, stats: Stats) -> None:
        drafted = sum(sum(source.proposed) for source in stats.speculation.values())
        accepted = sum(sum(source.accepted) for source in stats.speculation.values())
        counts = stats.prompt_tokens, stats.reused_tokens, stats.new_tokens, stats.forwards, drafted, accepted
        for name, count in zip(_COUNTERS, counts, strict=True):
            self._counters[name].inc(count)
            self._totals[name] += count
        for name, (above, below) in _RATIOS.items():
            self._ratios[name].set(self._totals[above] / max(1, self._totals[below]))

    def show(self, load: Load) -> None:
        for name, value in load._asdict().items():
            self._gauges[name].set(value)
