import functools
import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from lit_dlm_kernels.cpu import Matrix, build_failure, library, matmul, most_likely
from tests.cpu_kernels import TARGETS, built_for, needs_kernels


@pytest.fixture(params=TARGETS, scope="module")
def target(request):
    with built_for(request.param):
        yield


@needs_kernels
@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_matmul_is_exact_at_every_edge_of_a_tile(dtype, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    edges = itertools.product([0, 1, 2, 3, 4, 7, 32, 37], [1, 16, 83], [1, 12, 41])
    for rows, inputs, outputs in [*edges, (5, 1601, 50), (133, 1601, 50), (601, 40, 29)]:
        # Whole numbers, so that every order of summation is exact. x is strided, and the weight misaligned.
        x, weight = torch.randint(-9, 9, (inputs, rows)).T, torch.randint(-9, 9, (outputs * inputs + 1,))
        bias, scales = torch.randint(-9, 9, (2, outputs))
        stored, expected = weight.to(dtype)[1:].view(outputs, inputs), x @ weight[1:].view(outputs, inputs).T
        assert torch.equal(matmul(x.float(), Matrix(stored)), expected.float())
        found = matmul(x.float(), Matrix(stored, bias.float(), scales.float()))
        assert torch.equal(found, (expected * scales + bias).float())


@needs_kernels
@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("width", [3, 16, 50_001])
def test_most_likely_is_the_first_argmax_and_its_softmax(width):
    logits = 4 * torch.randn(5, width)
    logits[0, 1], logits[1, [0, -1]], logits[2, 2], logits[3] = 99, 50, math.nan, -math.inf
    allowed = logits.double().index_fill(1, torch.tensor(1), -math.inf)
    tokens, probabilities = most_likely(logits, banned=1)
    assert tokens.tolist() == allowed.argmax(-1).tolist()
    assert_close(probabilities, allowed.softmax(-1).amax(-1).float(), atol=0, rtol=2e-6, equal_nan=True)


@needs_kernels
@pytest.mark.parametrize(
    "call",
    [
        lambda: Matrix(torch.ones(16, 3).T),
        lambda: Matrix(torch.ones(3, 16).half()),
        lambda: Matrix(torch.ones(3, 0)),
        lambda: Matrix(torch.ones(3, 16), bias=torch.ones(4)),
        lambda: matmul(torch.ones(2, 16), Matrix(torch.ones(3, 32))),
        lambda: matmul(torch.ones(2, 16).bfloat16(), Matrix(torch.ones(3, 16))),
        lambda: most_likely(torch.ones(2, 16), banned=16),
    ],
)
def test_what_c_would_misread_is_refused(call):
    with pytest.raises((ValueError, IndexError)):
        call()


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds a small library as a new process would, and returns how often the compiler has linked so far."""
    (tmp_path / "empty.c").write_text("".join(f"void {name}(void) {{}}\n" for name in library._ARGUMENTS))
    monkeypatch.setattr(library, "SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    commands, run = [], library._run
    monkeypatch.setattr(library, "_run", lambda *command: commands.append(command) or run(*command))

    def build():
        assert not isinstance(library._build.__wrapped__(), str)
        return sum("-shared" in command for command in commands)

    return build


@needs_kernels
def test_a_build_is_reused_until_the_source_or_what_the_compiler_sees_changes(build, tmp_path, monkeypatch):
    header = tmp_path / "processor.txt"
    header.write_text("#define FEATURE 1\n")
    monkeypatch.setenv("CC", f"cc -include {header}")
    assert [build(), build()] == [1, 1]
    header.write_text("#define FEATURE 2\n")
    assert build() == 2
    (tmp_path / "more.h").write_text("// changed")
    assert [build(), build()] == [3, 3]


@needs_kernels
@pytest.mark.parametrize("fault", ["others may write", "is a file", "is damaged"])
def test_a_cache_that_cannot_be_used_is_passed_over(fault, build, tmp_path):
    folder = tmp_path / "cache/lit_dlm_kernels"
    folder.parent.mkdir()
    if fault == "is a file":
        folder.touch()
    else:
        folder.mkdir()
        folder.chmod(0o777 if fault == "others may write" else 0o700)
    if fault == "is damaged":
        (folder / f"{library._fingerprint(['cc', *library.FLAGS])}.so").write_text("no library")
    assert [build(), build()] == [1, 2]


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", "no-such-compiler"), ("false", "false failed")])
def test_a_missing_or_failing_compiler_is_named(compiler, cause, monkeypatch):
    monkeypatch.setattr(library, "_build", functools.cache(library._build.__wrapped__))
    monkeypatch.setenv("CC", compiler)
    assert cause in build_failure()
