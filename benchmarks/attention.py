"""Time span attention against dense-mask SDPA: `python benchmarks/attention.py [--device cuda]`.

The two take turns, so that both meet the same noise. Masks and plans are shared by a model's
layers, so they are made before the clock starts; the column "plan" is what the first layer adds.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_dlm_kernels import Spans, span_attention
from lit_dlm_kernels.spans import additive_mask, visible_keys


class Case(NamedTuple):
    ranges: Tensor
    heads: int
    kv_heads: int
    head_size: int
    training: bool


def two_streams(documents: int, prompt: int, answer: int, block: int) -> Tensor:
    """One flat row: the clean tokens of all documents, then their noisy answers."""
    length = prompt + answer
    clean, noisy = [], []
    for start in range(0, documents * length, length):
        clean += [(start, start + i + 1, 0, 0) for i in range(prompt)]
        for block_start in range(start + prompt, start + length, block):
            own = documents * length + len(noisy)
            clean += block * [(start, block_start + block, 0, 0)]
            noisy += block * [(start, block_start, own, own + block)]
    return torch.tensor([clean + noisy])


def decoding(lengths: range, queries: int) -> Tensor:
    """A block of queries at the end of each row."""
    return torch.tensor([queries * [(0, length, 0, 0)] for length in lengths])


CASES = {
    "train, 32 tiny documents": Case(two_streams(32, 18, 32, 8), 4, 4, 24, training=True),
    "train, 8 documents of 200": Case(two_streams(8, 72, 128, 16), 9, 3, 64, training=True),
    "train, 1 document of 2,048": Case(two_streams(1, 0, 2048, 32), 8, 8, 64, training=True),
    "decode, 1 row, 1 token": Case(decoding(range(256, 257), 1), 9, 3, 64, training=False),
    "decode, 16 rows, 16 tokens": Case(decoding(range(128, 384, 16), 16), 9, 3, 64, training=False),
}


def measure(case: Case, device: torch.device, dtype: torch.dtype, rounds: int) -> list[float]:
    """Median ms of dense SDPA, of span attention, and of span attention on new spans."""
    ranges = case.ranges.to(device)
    batch, queries, _ = ranges.shape
    keys = int(ranges.max())
    q, k, v = (
        torch.randn(batch, length, heads, case.head_size, device=device, dtype=dtype)
        .transpose(1, 2)
        .requires_grad_(case.training)
        for length, heads in ((queries, case.heads), (keys, case.kv_heads), (keys, case.kv_heads))
    )
    d_out = torch.randn_like(q)
    spans = Spans(ranges, keys)
    mask = additive_mask(visible_keys(ranges, keys), dtype).unsqueeze(1)
    contenders = [
        lambda: F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=case.heads > case.kv_heads),
        lambda: span_attention(q, k, v, spans),
        lambda: span_attention(q, k, v, Spans(ranges, keys)),
    ]

    def milliseconds(attend: Callable[[], Tensor]) -> float:
        calls = 1 if case.training else 30
        start = time.perf_counter()
        for _ in range(calls):
            out = attend()
            if case.training:
                torch.autograd.grad(out, (q, k, v), d_out)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return 1000 * (time.perf_counter() - start) / calls

    _warm_up, *timings = ([milliseconds(attend) for attend in contenders] for _ in range(1 + rounds))
    return [statistics.median(column) for column in zip(*timings, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    dtype = torch.bfloat16 if args.device.type == "cuda" else torch.float32
    print(f"torch {torch.__version__}, {args.device}, {dtype}, {torch.get_num_threads()} threads, median ms")
    print(f"{'':28}{'dense':>10}{'spans':>10}{'plan':>10}{'speed-up':>10}")
    for name, case in CASES.items():
        dense, spans, first = measure(case, args.device, dtype, args.rounds)
        print(f"{name:28}{dense:10.3f}{spans:10.3f}{first - spans:10.3f}{dense / spans:9.2f}×")


if __name__ == "__main__":
    main()
