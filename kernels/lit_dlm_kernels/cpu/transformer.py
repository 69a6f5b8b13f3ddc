"""A pass through a transformer of Llama's kind, in fp32. The structures mirror those of `transformer.c`."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import c_double, c_int64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from lit_dlm_kernels.cpu.library import check, kernels
from lit_dlm_kernels.cpu.matmul import Matrix, address_of

#: (layer, q [N, H, D], k, v [N, Hkv, D]) → [N, H, D]. The queries are already scaled.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Architecture(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    # Queries are scaled by 1 + sharpening · ln(1 + ⌊position / first_length⌋).
    sharpening: float = 0.0
    first_length: int = 1


class Layer(NamedTuple):
    q: Matrix
    k: Matrix
    v: Matrix
    out: Matrix
    gate: Matrix
    up: Matrix
    down: Matrix
    attention_norm: Tensor  # [width]
    mlp_norm: Tensor  # [width]
    q_norm: Tensor | None  # [D]
    k_norm: Tensor | None  # [D]
    window: int | None
    scale: float


class Pages(NamedTuple):
    """Where a pass writes and reads its keys. Key j of row r is at the place `table[r, j // 64] · 64 + j % 64`."""

    ranges: Tensor  # [N, 4]
    second_positions: Tensor  # [N]
    places: Tensor  # [N]
    table: Tensor  # [R, P]
    row_starts: Tensor  # [R + 1]
    storage: Sequence[Tensor]  # each layer's keys and then its values, [Hkv, places, D]


class _Layer(ctypes.Structure):
    _fields_ = (("matrices", Matrix * 7), ("norms", c_void_p * 4), ("window", c_int64), ("scale", c_double))


# These two are packed, which takes a fraction of the time that a `ctypes.Structure` does.
_MODEL = struct.Struct("2P5q2d")
_PASS = struct.Struct("7P3qd6P3q")


class Transformer:
    """Reads the layers' weights in place, and keeps them alive. Several threads may call it at once."""

    def __init__(self, architecture: Architecture, layers: Sequence[Layer], final_norm: Tensor) -> None:
        self.architecture, self.layers, self.final_norm = architecture, tuple(layers), final_norm
        self.width, self._kernels = len(final_norm), kernels()
        heads, kv_heads, dim, eps, sharpening, first_length = architecture
        if not layers or dim % 2 or heads % kv_heads:
            raise ValueError("This needs a layer, an even head size, and key heads that divide the query heads.")
        self._layers = (_Layer * len(layers))(*map(self._describe, layers))
        addresses = ctypes.addressof(self._layers), address_of(final_norm, torch.float32, self.width)
        self._model = _MODEL.pack(*addresses, len(layers), heads, kv_heads, dim, first_length, eps, sharpening)

    def __call__(
        self,
        embeddings: Tensor,
        positions: Tensor,
        rotary: tuple[Tensor, float],
        attention: Pages | Attend,
        outputs: Tensor | None = None,
        taps: Sequence[int] | None = None,
    ) -> Tensor:
        """Embeddings [N, width] → the final states [n, width] of the tokens `outputs`, by default all.

        Args:
            rotary: The frequencies [D / 2], and a factor for the cosines and sines.
            attention: With pages the whole pass is one call. A function is called once for each layer.
            taps: Inner layers whose outputs are wanted too. The result is then [n, len(taps) + 1, width].
        """
        tokens, depth = embeddings.shape[0], len(self.layers)
        count, tapped = tokens if outputs is None else outputs.numel(), struct.pack(f"{len(taps or ())}q", *taps or ())
        states = embeddings.new_empty((count, self.width) if taps is None else (count, len(taps) + 1, self.width))
        activations = embeddings.new_empty(self._kernels.activations_size(self._model, max(tokens, count)))
        pages, _storage = self._describe_pages(attention, tokens) if isinstance(attention, Pages) else ((0,) * 9, b"")
        described = _PASS.pack(
            address_of(embeddings, torch.float32, tokens * self.width),
            address_of(rotary[0], torch.float32, self.architecture.head_dim // 2),
            address_of(positions, torch.int64, tokens),
            address_of(outputs, torch.int64, count),
            _address_of_bytes(tapped),
            states.data_ptr(),
            activations.data_ptr(),
            *(tokens, count, len(taps or ()), rotary[1]),
            *pages,
        )
        run, threads = self._kernels.run_pass, torch.get_num_threads()
        if isinstance(attention, Pages):
            check(run(self._model, described, 0, depth, threads))
            return states
        qkv, attended = self._attention_views(activations, tokens, max(tokens, count))
        for layer in range(depth):
            check(run(self._model, described, layer, layer, threads))
            attended.copy_(attention(layer, *qkv))
        if count:
            check(run(self._model, described, depth, depth, threads))
        return states

    def _describe(self, layer: Layer) -> _Layer:
        heads, kv_heads, dim = self.architecture[:3]
        width, mlp, matrices = self.width, self.layers[0].down.inputs, layer[:7]
        shapes = [(count * dim, width) for count in (heads, kv_heads, kv_heads)]
        shapes += [(width, heads * dim), (mlp, width), (mlp, width), (width, mlp)]
        if [(x.outputs, x.inputs) for x in matrices] != shapes or (layer.q_norm is None) != (layer.k_norm is None):
            raise ValueError(f"A layer's matrices must have the shapes {shapes}, and q and k a norm each or none.")
        sizes = (layer.attention_norm, width), (layer.mlp_norm, width), (layer.q_norm, dim), (layer.k_norm, dim)
        norms = tuple(address_of(norm, torch.float32, size) for norm, size in sizes)
        return _Layer(matrices, norms, layer.window or 0, layer.scale)

    def _describe_pages(self, pages: Pages, tokens: int) -> tuple[tuple[int, ...], bytes]:
        """The fields of C's `Pages`, and an array that they point to."""
        (rows, table_width), places = pages.table.shape, pages.storage[0].shape[1]
        size = self.architecture.kv_heads * places * self.architecture.head_dim
        storage = struct.pack(f"{2 * len(self.layers)}P", *[address_of(x, torch.float32, size) for x in pages.storage])
        fields = (
            address_of(pages.ranges, torch.int64, 4 * tokens),
            address_of(pages.second_positions, torch.int64, tokens),
            address_of(pages.places, torch.int64, tokens),
            address_of(pages.table, torch.int64, rows * table_width),
            address_of(pages.row_starts, torch.int64, rows + 1),
            _address_of_bytes(storage),
        )
        return (*fields, rows, table_width, places), storage

    def _attention_views(self, activations: Tensor, tokens: int, rows: int) -> tuple[Sequence[Tensor], Tensor]:
        """q, k and v, and the place for attention's result. It starts at the next cache line after `rows` of them."""
        heads, kv_heads, dim = self.architecture[:3]
        all_heads = heads + 2 * kv_heads
        qkv = activations[: tokens * all_heads * dim].view(tokens, all_heads, dim)
        attended = activations.narrow(0, -(-rows * all_heads * dim // 16) * 16, tokens * heads * dim)
        return qkv.split_with_sizes([heads, kv_heads, kv_heads], dim=1), attended.view(tokens, heads, dim)


def _address_of_bytes(data: bytes) -> int:
    return c_void_p.from_buffer(ctypes.c_char_p(data)).value or 0
