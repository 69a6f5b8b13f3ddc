import math
from unittest import mock

import numpy as np
import pytest
import torch
from scipy.special import hyp0f1
from torch.testing import assert_close

from lit_dlm import DataModule
from lit_dlm.backbone import losses
from lit_dlm.evaluation.spectra import variance_shares_if_random
from lit_dlm.methods.sigma import SUSReg
from lit_dlm.methods.sigma.denoiser import Geometry
from lit_dlm.methods.sigma.diagnostics import describe_geometry, effective_dimension, nearest_neighbour_distances
from lit_dlm.methods.sigma.susreg import sphere_characteristic
from tests.methods.sigma.models import sigma_model


def sphere(count):
    return torch.nn.functional.normalize(torch.randn(count, 16), dim=-1)


def test_the_spheres_characteristic_function():
    u = torch.tensor([1, 2.5, 5, 20, 40], dtype=torch.float64)
    assert sphere_characteristic(u, 16)[:3].tolist() == pytest.approx([0.9692, 0.8208, 0.4408], abs=5e-5)
    for d in (2, 16):
        assert sphere_characteristic(u[:4], d).tolist() == pytest.approx(
            hyp0f1(d / 2, -(u[:4].numpy() ** 2) / 4), abs=1e-7
        )


@pytest.mark.slow_if(lambda vocab_size, scale: (vocab_size, scale) in ((3, 4), (100, 1)))
@pytest.mark.parametrize("vocab_size", [3, 100])
@pytest.mark.parametrize(("scale", "expected"), [(1, 0.143973), (4, 1.07369)])
def test_uniform_points_have_the_same_expected_statistic_at_any_size(vocab_size, scale, expected):
    susreg, generator = SUSReg(directions=32, frequency_scale=scale), torch.Generator().manual_seed(1)
    samples = torch.stack([susreg.statistic(sphere(vocab_size), generator) for _ in range(1500)])
    error = samples.std() / math.sqrt(len(samples))
    assert error < 0.015 * expected
    assert abs(samples.mean() - expected) < 3 * error


def test_the_chunked_statistic_and_its_gradient_are_the_plain_integrals(monkeypatch):
    monkeypatch.setattr(losses, "LOGITS_PER_CHUNK", 500)
    table = sphere(20).abs().requires_grad_()
    directions = torch.nn.functional.normalize(torch.randn(7, 16, generator=torch.Generator().manual_seed(0)), dim=-1)
    u = torch.linspace(-5, 5, 17)
    empirical = torch.exp(1j * 2 * u * (table @ directions.T)[..., None]).mean(0)
    gap = empirical - torch.tensor(hyp0f1(8, -np.square(2 * u.numpy()) / 4)).float()
    expected = 20 / 7 * torch.trapezoid((gap.real**2 + gap.imag**2) * torch.exp(-(u**2) / 2), u).sum()
    ours = SUSReg(directions=7, frequency_scale=2).statistic(table, torch.Generator().manual_seed(0))
    assert_close(ours, expected)
    assert_close(torch.autograd.grad(ours, table), torch.autograd.grad(expected, table))


def test_diagnostics_of_the_corners_of_an_octahedron():
    corners = torch.cat([torch.eye(16)[:3], -torch.eye(16)[:3]])
    assert effective_dimension(corners) == pytest.approx(3)
    assert nearest_neighbour_distances(corners).tolist() == pytest.approx([math.sqrt(2)] * 6)


def test_unused_tokens_do_not_hide_a_collapse():
    geometry, use = Geometry(327, 16, (-3, 6)), torch.zeros(327, dtype=torch.int64)
    geometry.embeddings.data[:4], use[:4] = (
        torch.cat([torch.eye(16)[:2], -torch.eye(16)[:2]]),
        torch.tensor([3, 1, 3, 1]),
    )
    found = describe_geometry(geometry, use)
    # The variances are 3/4 and 1/4.
    assert found["effective_dimension"] == pytest.approx(1 / (0.75**2 + 0.25**2))
    assert found["neighbour_distance_min"] == pytest.approx(math.sqrt(2))
    assert found["effective_dimension"] < found["effective_dimension_if_random"] < 3


def test_susreg_on_the_used_tokens_moves_no_other():
    model = sigma_model(susreg=SUSReg(tokens="used", directions=4))
    data = DataModule(
        train=[{"question": "Ann has", "answer": f"{n} pens "} for n in (10, 11, 12)], val="builtin:word_problems:val"
    )
    data.attach(model.codec, model.context_length, 0)
    with mock.patch.object(type(model), "data", data):
        statistic = model(next(iter(data.train_dataloader())))["susreg"]
    [gradient] = torch.autograd.grad(statistic, model.denoiser.geometry.embeddings)
    moved = model.tokenizer.convert_ids_to_tokens(gradient.any(-1).nonzero()[:, 0].tolist())
    assert set(moved) == {"10 ", "11 ", "12 ", "pens ", "<|endoftext|>"}


def test_random_points_fill_all_dimensions_only_if_many_are_in_use():
    assert variance_shares_if_random(torch.ones(20_000, dtype=torch.int64), 4) == pytest.approx([0.25] * 4, abs=0.01)
    # Three points span a plane.
    assert variance_shares_if_random(torch.tensor([5, 0, 1, 2]), 4)[2:] == pytest.approx([0, 0], abs=1e-9)
