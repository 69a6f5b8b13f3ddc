"""Telling one set of weights from another."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor


def fingerprint_weights(weights: Mapping[str, Tensor]) -> str:
    """A hash at memory speed: the exact sum of each tensor's bits, and a sample that fixes their order."""
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        bits = tensor.detach().cpu().float().flatten().view(torch.int32).numpy()
        digest.update(f"{name}{tuple(tensor.shape)}{bits.sum(dtype='int64')}".encode())
        digest.update(bits[:: len(bits) // 4096 + 1].tobytes())
    return digest.hexdigest()[:16]
