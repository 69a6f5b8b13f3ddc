"""The host's work in a step at batch 1, on a model too small to count."""

from collections.abc import Iterator
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any
from unittest import mock

from benchmarks.measuring import Comparison, Contender, take_turns
from lit_dlm import Autoregressive, BlockDLM
from lit_dlm.decoding import graphs
from lit_dlm.methods.block_dlm import ThresholdSampler

TARGET_MS, TOKENS = 0.3, 200
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1}
# A replay that does nothing gives the same tokens again, so each step has to finish its block.
SETTINGS = {Autoregressive: {}, BlockDLM: {"sampler": ThresholdSampler(threshold=0)}}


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
        return 1000 * stats.decode_time / (stats.forwards - 1)

    return answer


def steps(rounds: int) -> Iterator[Comparison]:
    for method in SETTINGS:
        for as_for_graphs, work in ((False, "A whole step"), (True, "A step up to the graph's replay and after it")):
            [found] = take_turns(rounds, {"ours": step_time(method, as_for_graphs=as_for_graphs)}).values()
            work = f"{work}, {method.__name__}, one layer of width 16"
            yield Comparison(work, "the target", "ms", found, [TARGET_MS] * rounds, at_most=1)
