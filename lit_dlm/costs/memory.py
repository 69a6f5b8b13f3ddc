"""The tensors on one GPU at the peak of a step."""

from collections.abc import Sequence

from lit_dlm.costs.work import Weights, Work

FP32 = 4
LAYERS_GATHERED = 2  # the one that runs, and the next


def memory_by_part(
    weights: Sequence[Weights], work: Work, *, compute_bytes: int, ranks: int, shard_size: int | None
) -> dict[str, float]:
    """In bytes. `work` is of one pass, and `shard_size` is None without FSDP.

    The parts add up, because Lightning keeps a step's gradients until the next step's first backward pass.
    """
    shards, uses_ddp = shard_size or 1, shard_size is None and ranks > 1
    trained = sum(part.count for part in weights if part.role == "trained")
    # DDP waits for a gradient of every weight that ever trains.
    with_gradient = trained + uses_ddp * sum(part.count for part in weights if part.role == "idle")
    # FSDP gathers layers in 16 bits to begin with.
    cast = sum(part.cast for part in weights if shard_size is None or part.place != "layers")
    parts = {
        "weights": sum(part.count * part.bytes_each / (1 if part.place == "whole" else shards) for part in weights),
        "gradients": FP32 * with_gradient / shards,
        "Adam's state": 2 * FP32 * trained / shards,
        "DDP's buckets": FP32 * with_gradient * uses_ddp,
        "gathered by FSDP": 0 if shard_size is None else _gathered(weights, compute_bytes),
        "FSDP's buffers": 0 if shard_size is None else FP32 * _reduced_at_once(weights),
        "autocast's copies": compute_bytes * cast * (compute_bytes < FP32),
        "activations": work.saved_bytes,
        "temporaries": work.passing_bytes,
    }
    return {name: size for name, size in parts.items() if size}


def _gathered(weights: Sequence[Weights], compute_bytes: int) -> float:
    total = 0.0
    for part in weights:
        gradient = FP32 * (part.role == "trained")
        if part.place == "root":
            total += part.count * (part.bytes_each + gradient)
        elif part.place == "layers" and part.count and part.role != "idle":
            # One layer's whole gradient waits to be reduced.
            total += part.count / part.layers * (LAYERS_GATHERED * compute_bytes + gradient)
    return total


def _reduced_at_once(weights: Sequence[Weights]) -> float:
    """The gradients of the root and of a layer are copied into flat buffers, which the ranks then sum."""
    return sum(part.count / part.layers for part in weights if part.role == "trained" and part.count)
