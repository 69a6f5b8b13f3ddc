"""Random spans, from plausible to senseless."""

import random

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from tests.kernels.attention.layouts import Layout


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def layouts(draw, max_queries, max_keys):
    """Runs of queries whose four bounds stand still or slide, and may be reversed or out of bounds."""
    # Hypothesis favours small integers, and the bugs are at the edges of tiles.
    rng = random.Random(draw(st.integers(0, 2**32)))
    queries = rng.choice([1, rng.randint(2, 20), *3 * [rng.randint(max_queries // 2, max_queries)]])
    keys = rng.choice([rng.randint(1, 20), *3 * [rng.randint(max_keys // 2, max_keys)]])

    def bound():
        on_edge = 32 * rng.randint(0, keys // 32) + rng.randint(-1, 1)
        return rng.choice([0, keys, on_edge, rng.randint(-3, keys + 3)])

    def row():
        ranges = []
        longest_run = rng.choice([1, 40, 4 * queries])
        while len(ranges) < queries:
            bounds = [b for _ in range(2) for b in sorted([bound(), bound()], reverse=rng.random() < 0.25)]
            slopes = [rng.random() < 0.25 for _ in bounds]
            for i in range(rng.randint(1, longest_run)):
                ranges.append(tuple(b + slope * i for b, slope in zip(bounds, slopes, strict=True)))
        return ranges[:queries]

    return Layout([row() for _ in range(draw(st.integers(1, 2)))], keys)
