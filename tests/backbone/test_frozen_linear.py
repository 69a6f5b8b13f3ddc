import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lit_dlm import Autoregressive, Sampler, UserError
from lit_dlm.backbone import frozen_linear, linear
from lit_dlm.backbone.frozen_linear import FrozenLinear, Int8Linear
from tests.methods.dlite.drafters import greedy
from tests.tiny import random_tokens, stock, tiny


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("rows", [0, 1, 2, 17, 40])
@pytest.mark.parametrize("has_compiler", [True, False])
def test_every_number_of_rows_gets_the_product(rows, threads, has_compiler, monkeypatch):
    if not has_compiler:
        monkeypatch.setattr(linear, "_has_kernel", lambda: False)
        monkeypatch.setattr(frozen_linear, "few_rows_product", None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    weight, bias, x = torch.randn(384, 512), torch.randn(384), torch.randn(rows, 512)
    assert_close(
        FrozenLinear(weight, bias)(x), F.linear(x.double(), weight.double(), bias.double()).float(), atol=1e-4, rtol=0
    )


def test_a_trainable_layer_decodes_from_its_present_weights():
    layer, x = linear.Linear(512, 384, bias=False), torch.randn(2, 3, 512)
    with torch.no_grad():
        layer(x)
        layer.weight.mul_(2)
        assert_close(layer(x), x @ layer.weight.T, atol=1e-4, rtol=0)


@pytest.mark.parametrize("width", [64, 24])
@pytest.mark.parametrize("rows", [1, 2, 9])
def test_int8_is_within_half_a_step_of_each_weight(rows, width):
    weight, bias = torch.randn(10, width) * torch.logspace(-3, 1, 10)[:, None], torch.zeros(10)
    weight[3] = 0
    error = (Int8Linear(weight, bias)(torch.eye(width)[:rows]).T - weight[:, :rows]).abs()
    # Half of 1/127 for the integers, and as much again for bf16.
    assert (error <= weight.abs().amax(1, keepdim=True) / 127).all()
    assert error.any()


def test_int8_decodes_the_rounded_model_and_leaves_the_exact_one_alone():
    model, prompt = tiny(Autoregressive), random_tokens(9)
    hidden = torch.randn(5, 32)
    with model.backbone.inference("int8"):
        rounded = model.backbone.logits(hidden)
    assert 0 < (rounded - stock(model).lm_head(hidden)).abs().max() < 0.1
    assert len(model.generate([prompt], int8=True, max_new_tokens=8)[0].token_ids) == 8
    assert model.generate([prompt], max_new_tokens=8)[0].token_ids == greedy(stock(model), prompt, 8)


def test_int8_is_refused_where_it_would_do_nothing():
    model = tiny(Autoregressive)
    model.backbone.cast_weights(torch.bfloat16)
    with pytest.raises(UserError, match="int8 decoding needs"):
        model.generate("hi", int8=True)
    with pytest.raises(UserError, match="compile and int8"):
        Sampler(int8=True, compile=True)


@pytest.mark.skipif(not linear.has_one_dnn(), reason="needs oneDNN")
@pytest.mark.parametrize("is_intel", [True, False])
def test_training_multiplies_through_one_dnn_except_on_intels_processors(is_intel, monkeypatch):
    monkeypatch.setattr(linear, "is_intel", lambda: is_intel)
    with torch.profiler.profile() as profile:
        linear.Linear(256, 256)(torch.ones(256, 256))
    assert any("mkldnn" in event.name for event in profile.events()) != is_intel
