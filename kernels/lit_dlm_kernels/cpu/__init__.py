"""Kernels in C for decoding on the CPU. They are compiled at first use, and run on torch's threads."""

from lit_dlm_kernels.cpu.library import build_failure
from lit_dlm_kernels.cpu.matmul import Matrix, matmul
from lit_dlm_kernels.cpu.most_likely import most_likely
from lit_dlm_kernels.cpu.transformer import Architecture, Layer, Pages, Transformer

__all__ = ["Architecture", "Layer", "Matrix", "Pages", "Transformer", "build_failure", "matmul", "most_likely"]
