import math
from itertools import pairwise

import pytest
import torch
from scipy.stats import chisquare
from torch.testing import assert_close

from lit_dlm.methods.sigma import DDIM, DDPM, DEIS, DPMSolver
from lit_dlm.methods.sigma.solvers import Point
from lit_dlm.methods.sigma.steering import guide, sharpen


def solve(solver, y, posterior_mean, steps, start, end):
    before = None
    for gamma, following in pairwise(torch.linspace(start, end, steps + 1, dtype=torch.float64).tolist()):
        here = Point(gamma, y, posterior_mean(y, math.exp(gamma)))
        y, before = solver.step(here, following, before, lambda y=y: torch.randn_like(y)), here
    return y


@pytest.mark.parametrize(
    ("solver", "errors"),
    [(DDIM(), (4.10e-2, 2.07e-2)), (DPMSolver(), (1.46e-3, 3.79e-4)), (DEIS(), (8.07e-3, 2.15e-3))],
)
def test_on_gaussian_data_the_errors_are_the_reference_values(solver, errors):
    exact = math.sqrt((0.25 + math.exp(-5)) / (0.25 + math.exp(6)))
    one = torch.ones((), dtype=torch.float64)
    found = [solve(solver, one, lambda y, noise: 0.25 / (0.25 + noise) * y, steps, 6, -5) for steps in (32, 64)]
    assert [abs(float(y) / exact - 1) for y in found] == pytest.approx(errors, rel=5e-3)


@pytest.mark.parametrize("solver", [DDIM(), DDPM(), DPMSolver(), DEIS()])
def test_with_the_exact_posterior_a_solver_reproduces_a_correlated_blocks_law(solver):
    law = torch.tensor([0.45, 0.05, 0.15, 0.35], dtype=torch.float64)
    tokens = torch.eye(2, dtype=torch.float64)
    blocks = torch.stack([torch.cat([first, second]) for first in tokens for second in tokens])

    def posterior_mean(y, noise):
        return (law.log() + y @ blocks.T / noise).softmax(-1) @ blocks

    y = solve(
        solver, math.sqrt(1 + math.exp(12)) * torch.randn(4000, 4, dtype=torch.float64), posterior_mean, 256, 12, -5
    )
    assert chisquare(torch.cdist(y, blocks).argmin(-1).bincount(), 4000 * law).pvalue > 0.01


def test_guidance_and_temperature_commute():
    y, conditional, other = torch.randn(3, 5, dtype=torch.float64)
    w, tau = 3, 0.4
    expected = w / tau * conditional + (1 - w) / tau * other + (1 - 1 / tau) * y
    assert_close(sharpen(guide(conditional, other, w), y, tau), expected)
    assert_close(guide(sharpen(conditional, y, tau), sharpen(other, y, tau), w), expected)
