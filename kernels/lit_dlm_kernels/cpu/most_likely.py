"""From logits to a greedy token and its confidence."""

import torch
from torch import Tensor

from lit_dlm_kernels.cpu.library import check, kernels
from lit_dlm_kernels.cpu.matmul import address_of


def most_likely(logits: Tensor, banned: int) -> tuple[Tensor, Tensor]:
    """[n, V] in fp32 → each row's first argmax and its probability. The logits of `banned` are set to −∞."""
    rows, width = logits.shape
    tokens, probabilities = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows)
    address, results = address_of(logits, torch.float32, rows * width), (tokens.data_ptr(), probabilities.data_ptr())
    check(kernels().most_likely(address, rows, width, banned, *results, torch.get_num_threads()))
    return tokens, probabilities
