"""The host's work in a step at batch 1, on a model too small to count."""

from collections.abc import Iterator
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any
from unittest import mock

from benchmarks.measuring import Comparison, Contender, take_turns
from lit_dlm import Autoregressive, BlockDLM, DLiteDrafter, SigmaContinuous
from lit_dlm.engine.stepping import graphs
from lit_dlm.methods.block_dlm import ThresholdSampler
from lit_dlm.methods.dlite import SequentialHead

TARGET_MS, TOKENS = 0.3, 1000
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1}
SETTINGS: dict[Any, dict[str, Any]] = {
    Autoregressive: {},
    # A replay that does nothing gives the same tokens again, so each step has to finish its block.
    BlockDLM: {"sampler": ThresholdSampler(threshold=0)},
    SigmaContinuous: {"block_size": 16},
    DLiteDrafter: {"feature_count": 1, "layers": 1, "head": SequentialHead(4)},
}


def record_nothing(call: Any, *_: Any) -> tuple[Any, Any]:
    """A graph whose replay is free. What is left of a step is the host's part on a GPU, but for CUDA's own calls."""
    return SimpleNamespace(replay=lambda: None, pool=lambda: None), call()


def step_time(method: Any, *, as_for_graphs: bool) -> Contender:
    model = method("builtin:llama", config_overrides=SIZES, **SETTINGS[method]).eval()
    model.codec.stop_token_ids = ()

    def answer() -> float:
        with ExitStack() as patches:
            if as_for_graphs:
                patches.enter_context(mock.patch.multiple(graphs, can_record=lambda _: True, record=record_nothing))
            stats = model.generate([[1] * 16], max_new_tokens=TOKENS)[0].stats
        return 1000 * (stats.time_to_first_token + stats.decode_time) / stats.forwards

    return answer


def steps(rounds: int) -> Iterator[Comparison]:
    """In milliseconds for each pass of the backbone."""
    for method, as_for_graphs in [(Autoregressive, False), (BlockDLM, False), *((method, True) for method in SETTINGS)]:
        [found] = take_turns(rounds, {"ours": step_time(method, as_for_graphs=as_for_graphs)}).values()
        work = "The host's part of a step around its graphs" if as_for_graphs else "A whole step on the CPU"
        yield Comparison(f"{work}, {method.__name__}", "the target", "ms", found, [TARGET_MS] * rounds, at_most=1)
