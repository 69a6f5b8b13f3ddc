"""Losses over the vocabulary that never hold the logits of all rows at once."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import checkpoint

from lit_dlm.backbone.transfer import upload
from lit_dlm_kernels import vocabulary

Head = Callable[[Tensor], Tensor]  # hidden states [n, H] → logits [n, V]

# 64 MB in fp32. glibc keeps blocks under 32 MB on its heap, where hundreds of them fragment it by gigabytes.
LOGITS_PER_CHUNK = 2**24
# Each chunk adds to the head's whole gradient in fp32. With under about 800 rows an H100 would wait for that.
LOGITS_PER_CUDA_CHUNK = 2**28
# A compiled decoding step has its chunks unrolled, so their number must not depend on the batch.
COMPILED_CHUNKS = 8


def logits_per_chunk(device_type: str) -> int:
    return LOGITS_PER_CUDA_CHUNK if device_type == "cuda" else LOGITS_PER_CHUNK


def map_chunks(function: Callable[..., Tensor], *rows: Tensor, width: int, recompute: bool = True) -> Tensor:
    """`function(*rows)`, for a function that treats each row alone and makes tensors `width` wide for it.

    With `recompute`, each chunk's temporaries are dropped at once and made again in the backward pass.
    """
    size, count = max(1, logits_per_chunk(rows[0].device.type) // width), rows[0].shape[0]
    if statically_known_true(count <= size):
        return function(*rows)
    if torch.compiler.is_compiling():
        # The last row is repeated, up to equal chunks of two or more: a size of 0 or 1 would be compiled apart.
        index = torch.arange(COMPILED_CHUNKS * (count // COMPILED_CHUNKS + 2), device=rows[0].device)
        chunks = [[x[part] for x in rows] for part in index.clamp(max=count - 1).view(COMPILED_CHUNKS, -1)]
    else:
        chunks = [list(chunk) for chunk in zip(*(x.split(size) for x in rows), strict=True)]
    if not (recompute and torch.is_grad_enabled()):
        return torch.cat([function(*chunk) for chunk in chunks])[:count]
    return torch.cat([checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks])[:count]


def cross_entropy(head: Head, hidden: Tensor, targets: Tensor, *, vocab_size: int) -> Tensor:
    """−log softmax(head(hidden))[target], as [N]. The logits are made a chunk at a time."""

    def of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
        return vocabulary.cross_entropy(head(hidden), targets)

    return map_chunks(of_chunk, hidden, upload(targets, hidden.device), width=vocab_size)


def kl_divergence(teacher_head: Head, teacher: Tensor, head: Head, hidden: Tensor, *, vocab_size: int) -> Tensor:
    """KL(teacher ‖ student), as [N], from logits that are made a chunk at a time. The teacher gets no gradient."""

    def of_chunk(teacher: Tensor, hidden: Tensor) -> Tensor:
        with torch.no_grad():
            taught = teacher_head(teacher)
        return vocabulary.kl_divergence(head(hidden), taught)

    return map_chunks(of_chunk, teacher, hidden, width=vocab_size)
