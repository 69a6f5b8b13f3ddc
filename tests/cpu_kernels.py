"""The CPU's kernels at every vector width that this machine can run."""

import functools
from contextlib import contextmanager

import pytest
import torch

from lit_dlm_kernels.cpu import build_failure, library

_OLDER = {"AVX512": ["haswell", "x86-64"], "AVX2": ["x86-64"]}
TARGETS = ["native", *_OLDER.get(torch.backends.cpu.get_cpu_capability(), [])]

needs_kernels = pytest.mark.skipif(build_failure() is not None, reason="needs a C compiler and torch's OpenMP")


@contextmanager
def built_for(target):
    with pytest.MonkeyPatch.context() as patch:
        if target != "native":
            patch.setattr(library, "FLAGS", (*library.FLAGS, f"-march={target}"))
            patch.setattr(library, "_build", functools.cache(library._build.__wrapped__))
        yield
