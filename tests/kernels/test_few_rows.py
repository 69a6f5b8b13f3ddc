import platform

import pytest
import torch
from torch.testing import assert_close

from lit_dlm_kernels import few_rows
from lit_dlm_kernels.few_rows import build_failure, few_rows_product

TARGETS = {"AVX512": ["native", "haswell", "x86-64"], "AVX2": ["native", "x86-64"]}


@pytest.fixture
def rebuilt():
    few_rows._build.cache_clear()
    yield
    few_rows._build.cache_clear()


@pytest.mark.skipif(platform.system() != "Linux", reason="torch's OpenMP is found on Linux only")
@pytest.mark.parametrize("target", TARGETS.get(torch.backends.cpu.get_cpu_capability(), ["native"]))
def test_each_vector_width_gives_the_product_at_every_edge_of_a_tile(target, rebuilt, monkeypatch):
    monkeypatch.setattr(few_rows, "FLAGS", (*few_rows.FLAGS, f"-march={target}"))
    if "No such file" in (build_failure() or ""):
        pytest.skip("There is no C compiler.")
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        for rows, inputs, outputs in torch.cartesian_prod(*map(torch.tensor, ([0, 1, 4, 5, 11], [16, 80], [1, 6, 37]))):
            # Whole numbers, so that every order of summation is exact. x is strided, and the weight misaligned.
            x, weight = torch.randint(-9, 9, (inputs, rows)).T, torch.randint(-9, 9, (outputs * inputs + 1,))
            found = few_rows_product(x.float(), weight.float()[1:].view(outputs, inputs))
            assert_close(found, (x @ weight[1:].view(outputs, inputs).T).float(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("x", "weight"),
    [
        (torch.ones(2, 24), torch.ones(3, 24)),
        (torch.ones(2, 16), torch.ones(3, 32)),
        (torch.ones(2, 16), torch.ones(16, 3).T),
        (torch.ones(2, 16).half(), torch.ones(3, 16).half()),
    ],
)
def test_what_it_would_misread_is_refused(x, weight):
    if build_failure():
        pytest.skip("The kernel cannot be built here.")
    with pytest.raises(ValueError, match="takes fp32 matrices"):
        few_rows_product(x, weight)


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", "no-such-compiler"), ("false", "false failed")])
def test_a_missing_or_failing_compiler_is_named(compiler, cause, rebuilt, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    assert cause in build_failure()
