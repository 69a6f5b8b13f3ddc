import pytest
import torch


@pytest.fixture
def device(request):
    """The GPU. `make gpu-check FLAGS=--small` rehearses these tests on the CPU, where others cover the same ground."""
    if not (torch.cuda.is_available() or request.config.getoption("--gpu-check")):
        pytest.skip("needs a GPU")
    return "cuda" if torch.cuda.is_available() else "cpu"
