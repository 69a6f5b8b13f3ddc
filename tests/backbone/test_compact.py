"""A model loaded from bf16 values holds them in bf16, and behaves as the fp32 model that it says it is."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lit_dlm
from lit_dlm import Autoregressive
from lit_dlm.backbone import compact, linear
from lit_dlm.backbone.compact import stored
from lit_dlm.backbone.layout import Layout
from lit_dlm.cli import main
from tests.cpu_kernels import needs_kernels
from tests.methods.dlite.drafters import greedy
from tests.methods.every_method import DECODERS, decoder
from tests.tiny import random_tokens, stock, tiny

pytestmark = needs_kernels
PROMPT = random_tokens(9)


@pytest.fixture(autouse=True)
def every_matrix_is_large(monkeypatch):
    monkeypatch.setattr(compact, "SMALLEST_COMPACT", 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model, folder = tiny(Autoregressive, config={"tie_word_embeddings": True}), tmp_path_factory.mktemp("exact") / "m"
    for dtype in (torch.bfloat16, torch.float32):
        model.backbone.cast_weights(dtype)
    model.save(folder)
    return folder


@pytest.fixture
def model(folder):
    return lit_dlm.load(folder, device="cpu")


@pytest.fixture
def ordinary(folder):
    return Autoregressive(str(folder)).eval()


def held_in(model):
    return {stored(weight).dtype for weight in model.backbone.parameters() if weight.ndim == 2}


def answer(model, **settings):
    return model.generate([PROMPT], max_new_tokens=8, **settings)[0].token_ids


def test_decoding_and_looking_at_a_model_leave_one_copy_in_bf16(model, ordinary):
    assert answer(model.to("cpu").cpu().float().to(torch.float32).eval()) == greedy(stock(ordinary), PROMPT, 8)
    assert_close(model.score([PROMPT], [PROMPT]), ordinary.score([PROMPT], [PROMPT]))
    assert_close(model.embed([PROMPT]), ordinary.embed([PROMPT]))
    answer(model, int8=True)
    model.zero_grad()
    described = [[(x.dtype, x.shape, x.device, x.requires_grad) for x in m.parameters()] for m in (model, ordinary)]
    assert described[0] == described[1]
    rows = torch.tensor([3, 1])
    assert_close(model.requires_grad_(False).backbone.token_embeddings[rows], ordinary.backbone.token_embeddings[rows])
    assert held_in(model) == held_in(copy.deepcopy(model)) == {torch.bfloat16}
    assert (
        model.backbone.decoder()._weights.head.weight.data_ptr() == stored(model.backbone.token_embeddings).data_ptr()
    )


@pytest.mark.parametrize("name", DECODERS)
def test_no_method_widens_a_weight_by_decoding(name, tmp_path):
    model = decoder(name, tmp_path)
    for dtype in (torch.bfloat16, torch.float32):
        model.backbone.cast_weights(dtype)
    expected = answer(model, seed=0)
    compact.compact(model.backbone)
    assert answer(model, seed=0) == expected
    assert held_in(model) == {torch.bfloat16}


def test_a_decoding_command_leaves_one_copy_in_bf16(folder, monkeypatch):
    widened = []
    monkeypatch.setattr(compact, "widen", lambda x, widen=compact.widen: widened.append(x) or widen(x))
    monkeypatch.setattr(
        "lit_dlm.backbone.decoders.cpu.compact", lambda x: widened.append("start") or compact.compact(x)
    )
    main(["generate", str(folder), "Ann has 7 pens", "--max_new_tokens", "4", "--trainer.accelerator", "cpu"])
    assert widened == ["start"]


def test_a_matrix_that_is_not_exactly_bf16_stays_in_fp32():
    layer = nn.Linear(8, 8)
    layer.weight.data = torch.ones(8, 8)
    layer.weight.data[7, 7] += 2**-23
    compact.compact(layer)
    assert stored(layer.weight)[7, 7] == 1 + 2**-23


def saved_and_loaded(weight):
    torch.save(weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.data,
        lambda x: x.detach(),
        lambda x: x.detach().numpy(),
        lambda x: x[0],
        lambda x: x.T,
        lambda x: x.double(),
        lambda x: x.to(torch.float16),
        lambda x: x.to(torch.float32, copy=True),
        lambda x: torch.cat(tensors=[x, x]),
        lambda x: torch.ones(2, 32) @ x.mT,
        lambda x: x.nbytes,
        nn.Parameter,
        copy.copy,
        copy.deepcopy,
        saved_and_loaded,
    ],
)
def test_any_use_of_the_values_sees_an_ordinary_parameter(use, model, ordinary):
    assert_close(use(model.backbone.token_embeddings), use(ordinary.backbone.token_embeddings), atol=0, rtol=0)


@pytest.mark.parametrize("through_data", [False, True])
def test_an_edit_finer_than_bf16_is_kept_and_decoded(through_data, model, ordinary):
    before = answer(model)
    for weight in (m.backbone.transformer.model.layers[0].mlp.down_proj.weight for m in (model, ordinary)):
        with torch.no_grad():
            (weight.data if through_data else weight).mul_(-3.0001)
    assert before != answer(model) == greedy(stock(ordinary), PROMPT, 8)
    assert_close(model.state_dict(), ordinary.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("widened_in_inference", [False, True])
def test_training_takes_the_same_step(widened_in_inference, model, ordinary, monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST_PRODUCT", 1)
    monkeypatch.setattr(linear, "is_intel", lambda: False)
    inputs = torch.tensor(PROMPT), Layout.causal(torch.arange(len(PROMPT)))
    for one in (model, ordinary):
        if widened_in_inference:
            with one.backbone.inference("plain"):
                one.backbone(*inputs)
        one.backbone.logits(one.backbone(*inputs)).logsumexp(-1).sum().backward()
        torch.optim.SGD(one.parameters(), lr=1e-3).step()
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}
    assert_close(model.state_dict(), ordinary.state_dict(), atol=0, rtol=0)


def test_saving_writes_the_fp32_model(model, ordinary, tmp_path):
    model.save(tmp_path / "again")
    assert_close(Autoregressive(str(tmp_path / "again")).state_dict(), ordinary.state_dict(), atol=0, rtol=0)


def test_a_compiled_forward_pass_sees_the_fp32_model(model, ordinary):
    inputs = torch.tensor(PROMPT), Layout.causal(torch.arange(len(PROMPT)))
    with torch.no_grad():
        found = torch.compile(model.backbone, backend="aot_eager", fullgraph=True)(*inputs)
        assert_close(found, ordinary.backbone(*inputs))
