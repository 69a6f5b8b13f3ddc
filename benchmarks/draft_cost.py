"""Draft time and memory against the context's length: `python benchmarks/draft_cost.py`.

The drafters have the sizes of configs/small/dlite.yaml. Their cost does not depend on their weights or on the
target's depth, so both are random, and the target is a shallow stand-in that fills a long context quickly.
"""

import statistics
from typing import Any

import torch

from lit_dlm import DLiteDrafter
from lit_dlm.engine.session import Session
from lit_dlm.methods.dlite import MarkovHead, SequentialHead, SingleStage

CONTEXTS, ROUNDS, REPEATS = (128, 1000, 4000, 8000), 20, 5
TARGET = {"hidden_size": 576, "num_hidden_layers": 6, "num_attention_heads": 1, "num_key_value_heads": 1}
TARGET |= {"head_dim": 64, "intermediate_size": 1536, "vocab_size": 3000}
SHARED = {"feature_count": 6, "layers": 2, "width": 192, "recipe": SingleStage(), "config_overrides": TARGET}
DRAFTERS = {
    "DLite": {"head": SequentialHead(128)},
    "DSpark-like": {"head": MarkovHead(128), "history": "all", "composition": "none"},
}


def allocated_bytes(session: Session, prompt: list[int]) -> int:
    """All that the first draft after this prompt allocates."""
    stepper, sizes = session._engine.stepper, []
    draft = stepper.draft

    def profiled(*args: Any) -> Any:
        stepper.draft = draft
        with torch.profiler.profile(profile_memory=True) as profiler:
            result = draft(*args)
        sizes.extend(max(0, event.self_cpu_memory_usage) for event in profiler.events())
        return result

    stepper.draft = profiled
    session.generate(prompt)
    return sum(sizes)


def main() -> None:
    torch.manual_seed(0)
    models = {name: DLiteDrafter("builtin:llama", **SHARED, **settings).eval() for name, settings in DRAFTERS.items()}
    prompts = {context: torch.randint(256, (context,)).tolist() for context in CONTEXTS}
    sessions = {(name, n): model.session(max_new_tokens=ROUNDS) for name, model in models.items() for n in CONTEXTS}
    times: dict[tuple[str, int], list[float]] = {key: [] for key in sessions}
    for _ in range(1 + REPEATS):
        for (name, context), session in sessions.items():
            record = session.generate(prompts[context]).stats.speculation["drafter"]
            times[name, context].append(1000 * record.draft_time / record.rounds)
    print(f"{'':<14}{'context':>8}{'ms per draft':>14}{'allocated by a draft, MB':>26}{'draft cache, MB':>17}")
    for (name, context), session in sessions.items():
        layers = session._engine.cache.pool.layers
        # The history's layers have tuples for names.
        kept = context * sum(2 * keys[:, 0].nbytes for layer, (keys, _) in layers.items() if isinstance(layer, tuple))
        milliseconds, allocated = (
            statistics.median(times[name, context][1:]),
            allocated_bytes(session, prompts[context]),
        )
        print(f"{name:<14}{context:>8}{milliseconds:>14.2f}{allocated / 1e6:>26.2f}{kept / 1e6:>17.1f}")


if __name__ == "__main__":
    main()
