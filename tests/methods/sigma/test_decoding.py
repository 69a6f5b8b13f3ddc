"""Sampling against the paper's algorithm, one branch at a time, with no cache or batch, on stock transformers."""

import math
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from scipy.stats import chisquare
from torch.testing import assert_close

from lit_dlm import Sampler, UserError
from lit_dlm.engine.row import make_requests
from lit_dlm.methods.sigma import DDIM, DDPM, DEIS, DiffusionSampler, DPMSolver, SpeculativeSampler
from lit_dlm.methods.sigma.solvers import Point
from tests.methods.sigma.models import B, dense_logits, sigma_model, unit_embeddings
from tests.tiny import random_tokens, sequence_law, stock

PROMPTS = [random_tokens(length) for length in (3, 8, 1)]
BASE = DiffusionSampler(steps=3, guidance=2, score_temperature=0.9, max_new_tokens=7, seed=0)


@torch.no_grad()
def uncached(model, prompt, sampler):
    """The tokens, and each block's readout logits."""
    plain, E, text, readouts = stock(model), unit_embeddings(model), list(prompt), []
    generator = torch.Generator().manual_seed(make_requests([prompt], sampler.seed)[0].seed)
    t = torch.linspace(1, 0, sampler.steps + 1, dtype=torch.float64)
    grid = (model.denoiser.geometry.schedule(t).gamma if sampler.grid == "learned" else -3 + 9 * t).tolist()

    def noise():
        return torch.randn(B, 16, generator=generator).double()

    def alpha(gamma):
        return (1 + math.exp(gamma)) ** -0.5

    while len(text) < len(prompt) + sampler.max_new_tokens:
        z, estimate, before = noise(), None, None
        for gamma, following in pairwise(grid):
            first = dense_logits(model, plain, text, z, gamma, estimate)
            second = dense_logits(model, plain, text, z, gamma, conditional=sampler.guide_against != "no_prefix")
            estimate = first.softmax(-1) @ E if sampler.self_conditioning else None
            w, y, (c, u) = sampler.guidance, z / alpha(gamma), (x / sampler.logit_temperature for x in (first, second))
            mixed = (
                (u + w * (c - u)).softmax(-1)
                if sampler.guide_in == "logits"
                else w * c.softmax(-1) + (1 - w) * u.softmax(-1)
            )
            here = Point(gamma, y, y + (mixed @ E - y) / sampler.score_temperature)
            z, before = alpha(following) * sampler.solver.step(here, following, before, noise), here
        readouts.append(dense_logits(model, plain, text, z, grid[-1], estimate)[: sampler.commit])
        text += readouts[-1].argmax(-1).tolist()
    return text[len(prompt) :][: sampler.max_new_tokens], readouts


CASES = [
    {},
    {"guidance": 1},
    {"solver": DDPM()},
    {"solver": DPMSolver(), "grid": "learned"},
    {"solver": DEIS(), "self_conditioning": False},
    {"guide_in": "logits"},
    {"guide_against": "no_self_conditioning", "logit_temperature": 0.7},
    {"commit": 3},
]


@pytest.mark.parametrize("settings", CASES, ids=str)
def test_packed_cached_ragged_sampling_equals_separate_passes(settings):
    model, sampler, seen = sigma_model(), replace(BASE, **settings), []
    expected = [uncached(model, prompt, sampler) for prompt in PROMPTS]
    blocks = math.ceil(7 / (sampler.commit or B))
    for batch_size in (1, 2):
        results = model.generate(PROMPTS, sampler=sampler, batch_size=batch_size)
        assert [result.token_ids for result in results] == [tokens for tokens, _ in expected]
        assert all(result.stats.passes == {"prefill": 1, "decode": 3 * blocks, "readout": blocks} for result in results)
        assert all(result.stats.tpf == 7 / (4 * blocks) for result in results)

    class Spy(DiffusionSampler):
        def choose(self, logits, uniform):
            seen.append(logits.unflatten(0, (3, -1)))
            return super().choose(logits, uniform)

    model.generate(PROMPTS, sampler=Spy(**vars(sampler)))
    assert_close(
        torch.stack(seen, dim=1), torch.stack([torch.stack(logits) for _, logits in expected]), atol=0.02, rtol=1e-3
    )


def test_guidance_is_one_pass_of_twice_the_width_and_the_commit_rides_along():
    model, widths = sigma_model(), []
    model.backbone.register_forward_pre_hook(lambda _, args: widths.append(len(args[0])))
    model.generate([random_tokens(5)], sampler=replace(BASE, steps=2))
    model.generate([random_tokens(5)], sampler=replace(BASE, steps=2, guidance=1))
    assert widths == [5, 8, 8, 4, 4 + 8, 8, 4, 5, 4, 4, 4, 4 + 4, 4, 4]


def test_a_second_turn_on_a_reused_cache_equals_a_fresh_one():
    model = sigma_model(sampler=BASE)
    session, first = model.session(), random_tokens(5)
    second = first + session.generate(first).token_ids + random_tokens(2)
    result = session.generate(second)
    assert (result.token_ids, result.stats.reused_tokens) == (uncached(model, second, BASE)[0], 9)


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    return stock(model).generate(ids, max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("config", [None, {"sliding_window": 5}])
@pytest.mark.parametrize(
    "sampler",
    [Sampler(), SpeculativeSampler(draft_steps=1), SpeculativeSampler(draft_steps=3, draft_guidance=2)],
    ids=repr,
)
def test_autoregressive_mode_and_self_speculation_give_the_tokens_of_transformers(sampler, config):
    model = sigma_model("mistral", config)
    results = model.generate(PROMPTS, sampler=sampler, max_new_tokens=13, batch_size=2)
    assert [result.token_ids for result in results] == [greedy(model, prompt, 13) for prompt in PROMPTS]


def test_self_speculation_keeps_right_drafts_and_counts_both_kinds_of_pass():
    model, prompt = sigma_model(), random_tokens(5)
    truth = greedy(model, prompt, 13)
    wrong = [*truth[5:7], (truth[7] + 1) % 250, truth[8]]
    drafts = iter([truth[:4], wrong, truth[8:12]])
    model.denoiser.logits = lambda *_, **__: torch.eye(model.backbone.vocab_size)[next(drafts)]
    [result] = model.generate([prompt], sampler=SpeculativeSampler(draft_steps=1, max_new_tokens=13))
    assert result.token_ids == truth
    assert (result.stats.passes, result.stats.tpf) == ({"prefill": 1, "decode": 3, "verify": 3}, 13 / 6)
    rounds = result.stats.speculation["self"]
    assert (rounds.rounds, rounds.tokens, rounds.proposed, rounds.accepted) == (3, 13, [3, 3, 3], [3, 2, 2])


def test_sampled_self_speculation_has_the_law_of_the_causal_stream():
    model, prompt = sigma_model(), random_tokens(3)
    sampler = SpeculativeSampler(temperature=1.5, top_k=2, max_new_tokens=3, seed=0)
    seen = Counter(
        tuple(result.token_ids) for result in model.generate([prompt] * 600, sampler=sampler, batch_size=100)
    )
    law = sequence_law(stock(model), prompt, 3, temperature=1.5, top_k=2)
    assert set(seen) <= set(law)
    assert chisquare([seen[key] for key in law], [600 * p for p in law.values()]).pvalue > 0.01


@pytest.mark.parametrize(
    ("solver", "temperature", "warns"),
    [(DDIM(), 0.67, True), (DDIM(), 0.68, False), (DDPM(), 0.89, True), (DDPM(), 0.9, False)],
)
def test_overshoot_gets_a_warning(solver, temperature, warns, caplog):
    # Four steps over nine units of γ: 1 − r = 0.675 and κ = 0.895.
    sigma_model().stepper(DiffusionSampler(steps=4, solver=solver, score_temperature=temperature))
    assert ("overshoots" in caplog.text) == warns


def test_more_than_a_block_cannot_be_committed():
    with pytest.raises(UserError, match="more than the block size"):
        sigma_model().generate("hi", commit=B + 1)
