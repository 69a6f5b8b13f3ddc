import pytest
import torch
from torch.testing import assert_close

from lit_dlm.backbone import linear


@pytest.mark.parametrize("rows", [0, 1, 17, 70])
@pytest.mark.parametrize("has_compiler", [True, False])
def test_a_trainable_layer_decodes_from_its_present_weights(rows, has_compiler, monkeypatch):
    if not has_compiler:
        monkeypatch.setattr(linear, "has_kernels", lambda: False)
        monkeypatch.setattr(linear, "cpu", None)
    layer, x = linear.Linear(500, 384, bias=False), torch.randn(2, rows, 500)
    with torch.no_grad():
        layer(x)
        layer.weight.mul_(2)
        assert_close(layer(x), x @ layer.weight.T, atol=1e-4, rtol=0)


@pytest.mark.skipif(not linear.has_one_dnn(), reason="needs oneDNN")
@pytest.mark.parametrize("is_intel", [True, False])
def test_training_multiplies_through_one_dnn_except_on_intels_processors(is_intel, monkeypatch):
    monkeypatch.setattr(linear, "is_intel", lambda: is_intel)
    with torch.profiler.profile() as profile:
        linear.Linear(256, 256)(torch.ones(256, 256))
    assert any("mkldnn" in event.name for event in profile.events()) != is_intel
