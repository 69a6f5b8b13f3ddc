"""Peak memory of Sigma's loss at a large vocabulary: `python benchmarks/vocabulary_memory.py [--device cuda]`.

One training pass, forward and backward, with self-conditioning and SUSReg, on a one-layer backbone.
"""

import argparse
import resource
import sys
import time

import torch

from lit_dlm import SigmaContinuous
from lit_dlm.data.batching.batch import Batch, Documents

VOCABULARY, TOKENS, DOCUMENTS = 131_072, 4_096, 8


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def resident_bytes(device: str) -> int:
    """Where the present size cannot be read, the peak so far stands in for it."""
    if device == "cuda":
        return torch.cuda.memory_allocated()
    if sys.platform != "linux":
        return peak_bytes(device)
    with open("/proc/self/statm") as statm:  # noqa: PTH123
        return int(statm.read().split()[1]) * resource.getpagesize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    torch.manual_seed(0)
    model = SigmaContinuous("builtin:qwen3", config_overrides={"vocab_size": VOCABULARY, "num_hidden_layers": 1})
    model.to(device)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    lengths = torch.full((DOCUMENTS,), TOKENS // DOCUMENTS)
    documents = Documents(torch.randint(1000, VOCABULARY, (TOKENS,)), torch.ones(TOKENS, dtype=torch.bool), lengths)

    before, started = resident_bytes(device), time.perf_counter()
    model(Batch(documents, range(DOCUMENTS), seed=0))["loss"].backward()
    print(f"V = {VOCABULARY:,}, {TOKENS:,} scored tokens, {device}, {time.perf_counter() - started:.0f} s")
    print(f"Peak beyond weights and gradients: {(peak_bytes(device) - before) / 1e9:.2f} GB")
    print(f"One full matrix of logits would be {VOCABULARY * TOKENS * 4 / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
