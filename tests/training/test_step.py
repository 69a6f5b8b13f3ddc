"""Skipping a step without waiting for the device, selective checkpointing, and float8."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from lightning import Trainer
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers import GPT2Config, GPT2LMHeadModel

import lit_dlm
from lit_dlm import Autoregressive, BlockDLM, DataModule, UserError
from lit_dlm.data.batching.batch import Batch
from lit_dlm.data.word_problems import build_tokenizer
from lit_dlm.training.gradients import GradientGate
from tests.methods.sigma.models import sigma_model
from tests.tiny import ROOT, chat, documents, random_tokens, tiny, whole_batch

PEERS = ROOT / ".venv" / "peers"
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.mark.parametrize(("fused", "is_cpu", "known_at"), [(True, False, 3), (True, True, 2), (False, False, 2)])
def test_a_step_that_is_not_finite_changes_nothing_even_if_the_host_learns_of_it_later(fused, is_cpu, known_at):
    weight, reference, reports = (*(torch.nn.Parameter(torch.ones(2)) for _ in range(2)), [])
    optimizer, plain = torch.optim.AdamW([weight], fused=fused), torch.optim.AdamW([reference])
    gate = GradientGate(10, loss_is_scaled=False, report=lambda *skipped: reports.append((step, *skipped)))
    for step, gradient in enumerate([1.0, torch.nan, -0.5], 1):
        weight.grad = torch.full((2,), gradient)
        with mock.patch.object(torch.Tensor, "is_cpu", is_cpu):
            gate([weight], optimizer, step, 100.0, False)
        optimizer.step()
        if step != 2:
            reference.grad = torch.full((2,), gradient)
            plain.step()
    assert_close(weight, reference)
    assert reports == [(known_at, 2, 1)]


def test_selective_checkpointing_repeats_the_norms_but_no_matmul_and_no_attention():
    batch, found = whole_batch(documents(chat(random_tokens(5), random_tokens(9)))), {}
    for checkpointing in (False, "selective", True):
        model, norms = tiny(BlockDLM, block_size=4, activation_checkpointing=checkpointing), []
        model.backbone.transformer.model.layers[0].input_layernorm.register_forward_hook(
            lambda *_, norms=norms: norms.append(1)
        )
        counts = {torch.ops.lit_dlm.span_attention_forward: lambda *_, **__: 1}
        with FlopCounterMode(display=False, custom_mapping=counts) as counter:
            model(batch)["loss"].backward()
        found[checkpointing] = len(norms), counter.get_total_flops(), [weight.grad for weight in model.parameters()]
    assert [norms for norms, *_ in found.values()] == [1, 2, 2]
    assert found[False][1] == found["selective"][1] < found[True][1]
    assert_close(found["selective"][2], found[False][2])


def test_a_family_that_names_its_layers_otherwise_is_checkpointed_too():
    config = GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=330, attn_pdrop=0)
    model, calls = (
        Autoregressive(GPT2LMHeadModel(config), tokenizer=build_tokenizer(), activation_checkpointing=True),
        [],
    )
    model.backbone.transformer.transformer.h[0].ln_1.register_forward_hook(lambda *_: calls.append(1))
    model(whole_batch(documents(chat([1, 2], [3, 4]))))["loss"].backward()
    assert len(calls) == 2


def test_selective_checkpointing_follows_a_pass_that_has_filled_autocasts_cache():
    batch, gradients = whole_batch(documents(chat(random_tokens(5), random_tokens(9)))), []
    for checkpointing in (False, "selective"):
        model = sigma_model(self_conditioning=1.0, activation_checkpointing=checkpointing)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(batch)["loss"]
        gradients.append(torch.autograd.grad(loss, model.denoiser.from_latent.weight))
    assert_close(*gradients)


def fit(**settings):
    model, rows = (
        tiny(BlockDLM, block_size=4, **settings),
        [{"question": "Ann has", "answer": f"{n} pens"} for n in range(9)],
    )
    trainer = Trainer(max_steps=1, accelerator="cpu", num_sanity_val_steps=0, **QUIET)
    trainer.fit(model, DataModule(train=rows, val_size=1, batch_size=4))
    return model


def test_float8_without_torchao_says_what_to_install(monkeypatch):
    monkeypatch.setattr("lit_dlm.backbone.scaling.float8.find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"needs torchao: pip install '.\[float8\]'"):
        fit(float8=True)


def check_float8(folder):
    def gradient(model):
        loss = model(whole_batch(documents(chat(random_tokens(5), random_tokens(9)))))["loss"]
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])

    exact, rounded = fit(), fit(float8=True, activation_checkpointing="selective")
    a, b = (gradient(model) for model in (exact, rounded))
    assert 0.95 < torch.cosine_similarity(a, b, dim=0) < 0.9999
    assert rounded(Batch(documents(chat([1], [2])), range(0), 0))["loss"] == 0
    rounded.save(folder)
    texts = ["Ann has 3 pens"]
    assert_close(lit_dlm.load(folder).embed(texts), rounded.embed(texts))


@pytest.mark.slow
@pytest.mark.skipif(not (PEERS / "torchao").is_dir(), reason="needs `make peers`")
def test_emulated_float8_has_nearly_the_same_gradient_and_saves_a_plain_model(tmp_path):
    code = f"import sys; sys.path.append({str(PEERS)!r}); import {__name__} as t; t.check_float8({str(tmp_path)!r})"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
