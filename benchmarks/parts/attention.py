"""Span attention against dense-mask SDPA and FlexAttention.

A model's layers share masks, plans and tile lists, so all contenders make theirs before the clock starts.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.measuring import Comparison, Contender, take_turns
from lit_dlm.engine.stepping import graphs
from lit_dlm_kernels import Spans, span_attention
from lit_dlm_kernels.spans import additive_mask, visible_keys

BLOCK, LAYERS = 32, 36
Heads = tuple[int, int, int]  # of queries, of keys, and their size


def two_streams(length: int, device: torch.device) -> Tensor:
    """[1, 2 L, 4]: a document's clean tokens, then its noisy ones."""
    start = torch.arange(length, device=device) // BLOCK * BLOCK
    zero, end = torch.zeros_like(start), start + BLOCK
    clean, noisy = [zero, end, zero, zero], [zero, start, length + start, length + end]
    return torch.cat([torch.stack(clean, dim=-1), torch.stack(noisy, dim=-1)])[None]


def training(
    length: int, heads: Heads, device: torch.device, rounds: int, *, flex: bool = False
) -> Iterator[Comparison]:
    ranges = two_streams(length, device)
    # FlexAttention has no backward pass on the CPU.
    backward = not flex or device.type == "cuda"
    q, k, v = (x.requires_grad_(backward) for x in _inputs(ranges, 2 * length, heads))
    attends, d_out = _attends(q, k, v, ranges), torch.randn_like(q)
    if flex:

        def sees(_: Tensor, __: Tensor, query: Tensor, key: Tensor) -> Tensor:
            noisy, own, other = query >= length, query % length // BLOCK, key % length // BLOCK
            return torch.where(key >= length, noisy & (other == own), (other < own) | (~noisy & (other == own)))

        blocks = create_block_mask(sees, None, None, 2 * length, 2 * length, device=device)
        compiled = torch.compile(flex_attention, dynamic=False)
        attends["compiled FlexAttention"] = lambda: compiled(q, k, v, block_mask=blocks, enable_gqa=True)

    def with_backward(attend: Callable[[], Tensor]) -> Contender:
        def run() -> None:
            out = attend()
            if backward:
                torch.autograd.grad(out, (q, k, v), d_out)

        return run

    _check_agreement(attends)
    found = take_turns(rounds, {name: with_backward(attend) for name, attend in attends.items()})
    work = f"Span attention forward{' + backward' * backward}, two streams, L = {length:,}, {_describe(heads)}"
    ours, targets = found.pop("ours"), {"compiled FlexAttention": 1.3} if flex else {"dense-mask SDPA": 3}
    for peer, theirs in found.items():
        yield Comparison(work, peer, "ms", ours, theirs, at_least=targets.get(peer))


def decoding(keys: int, heads: Heads, device: torch.device, rounds: int) -> Iterator[Comparison]:
    """As in a model: each layer has keys of its own, and on CUDA the launches come from a graph."""
    ranges = torch.tensor([[(0, keys, 0, 0)] * BLOCK], device=device)
    layers, spans = [_inputs(ranges, keys, heads) for _ in range(LAYERS)], Spans(ranges, keys)
    attends = {
        "ours": partial(span_attention, spans=spans),
        "SDPA": partial(F.scaled_dot_product_attention, enable_gqa=True),
    }

    def in_every_layer(attend: Callable[..., Tensor]) -> Contender:
        def run() -> None:
            for q, k, v in layers:
                attend(q, k, v)

        return partial(graphs.Graph(run, (), device, []), ()) if graphs.can_record(device) else run

    _check_agreement({name: partial(attend, *layers[0]) for name, attend in attends.items()})
    found = take_turns(rounds, {name: in_every_layer(attend) for name, attend in attends.items()})
    work = f"Span attention in {LAYERS} layers, {BLOCK} queries on {keys:,} keys, {_describe(heads)}"
    yield Comparison(work, "SDPA with no mask", "ms", *found.values())


def _inputs(ranges: Tensor, keys: int, heads: Heads) -> list[Tensor]:
    dtype = torch.bfloat16 if ranges.is_cuda else torch.float32
    sizes = (ranges.shape[1], heads[0]), (keys, heads[1]), (keys, heads[1])
    return [torch.randn(1, *size, heads[2], device=ranges.device, dtype=dtype).transpose(1, 2) for size in sizes]


def _attends(q: Tensor, k: Tensor, v: Tensor, ranges: Tensor) -> dict[str, Callable[[], Tensor]]:
    spans, mask = Spans(ranges, k.shape[2]), additive_mask(visible_keys(ranges, k.shape[2]), q.dtype)[None]
    group = q.shape[1] // k.shape[1]

    def dense() -> Tensor:
        # As transformers does. With a mask, `enable_gqa` rules out the fused kernels on CUDA.
        keys, values = (x.repeat_interleave(group, dim=1) if group > 1 else x for x in (k, v))
        return F.scaled_dot_product_attention(q, keys, values, mask)

    return {"ours": lambda: span_attention(q, k, v, spans), "dense-mask SDPA": dense}


def _check_agreement(attends: dict[str, Callable[[], Tensor]]) -> None:
    ours, *others = (attend() for attend in attends.values())
    for theirs in others:
        torch.testing.assert_close(ours, theirs, atol=3e-2, rtol=3e-2)


def _describe(heads: Heads) -> str:
    return f"{heads[0]} heads of {heads[2]}"
