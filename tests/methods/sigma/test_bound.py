"""The bound, against quadrature for the source π = (0.8, 0.2) with antipodal embeddings."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from lit_dlm import SigmaContinuous
from lit_dlm.data.batching.batch import Batch, Documents
from lit_dlm.methods.sigma import SUSReg, module
from lit_dlm.methods.sigma.continuous import Draws
from lit_dlm.methods.sigma.schedule import TanhSchedule
from tests.methods.sigma.models import B, dense_logits, sigma_model, unit_embeddings, with_exact_denoiser
from tests.tiny import chat, documents, random_tokens, stock, tiny, whole_batch

AXIS = torch.eye(16)[0]
TABLE = {  # prior, reconstruction, diffusion, total
    (-3, 6): (0.001261, 0.000009, 0.499601, 0.500871),
    (0, 6): (0.001261, 0.267799, 0.231810, 0.500871),
    (-3, 14): (0, 0.000009, 0.500393, 0.500403),
}


def coin_model(endpoints, block_size=5, **settings):
    settings = {"self_conditioning": 0, "susreg": SUSReg(weight=0), **settings}
    model = tiny(SigmaContinuous, block_size=block_size, initial_endpoints=endpoints, **settings)
    return with_exact_denoiser(model, (0.8, 0.2), torch.stack([AXIS, -AXIS]))


def coin_text(blocks):
    return documents(chat([], [0, 0, 1, 0, 0] * blocks))


def bend(schedule):
    with torch.no_grad():
        schedule.a += 2
        schedule.b += 1


@pytest.mark.slow_if(lambda endpoints, bent: bent == (endpoints == next(iter(TABLE))))
@pytest.mark.parametrize("bent", [False, True])
@pytest.mark.parametrize(("endpoints", "expected"), TABLE.items())
@torch.no_grad()
def test_by_quadrature_the_terms_are_those_of_the_table_whatever_the_shape(endpoints, expected, bent):
    model, text = coin_model(endpoints, block_size=2), documents(chat([], [0, 1]))
    if bent:
        bend(model.denoiser.geometry.schedule)
    times, time_weights = np.polynomial.legendre.leggauss(40)
    t = torch.tensor([0, *(times + 1) / 2])
    epsilon = torch.linspace(-8, 8, 161, dtype=torch.float64)
    density = torch.softmax(-(epsilon**2) / 2, 0)
    noise = (epsilon[:, None, None] * AXIS).expand(len(t), -1, 2, -1).flatten(0, 1)
    totals = 0
    for token, p in enumerate((0.8, 0.2)):
        text = documents(chat([], [token]))
        blocks = model.cut(text)[torch.zeros(len(noise), dtype=torch.int64)]
        terms, _ = model.terms(text, model.likelihood_draws(blocks, t.repeat_interleave(len(epsilon)), noise))
        reconstruction, diffusion = (term.view(len(t), -1) @ density for term in terms[:2])
        totals += p * torch.stack([model.prior(), reconstruction[0], diffusion[1:] @ torch.tensor(time_weights / 2)])
    assert [*totals.tolist(), float(totals.sum())] == pytest.approx(expected, abs=3e-6)


def assert_within_error(samples, expected, largest_error):
    samples = torch.tensor([float(sample) for sample in samples])
    error = samples.std() / math.sqrt(len(samples))
    assert error < largest_error
    assert abs(samples.mean() - expected) < 3 * error


@torch.no_grad()
def test_the_training_estimator_validation_and_score_agree_with_the_table():
    model, text = coin_model((0, 6)), coin_text(200)
    batches = [whole_batch(text, seed) for seed in range(40)]
    assert_within_error([model(batch)["block_diffusion"] for batch in batches], 0.500871, 0.01)
    measures = [model.measures(batch) for batch in batches]
    for name, expected in (("reconstruction", 0.267799), ("diffusion", 0.231810), ("bound", 0.500871)):
        assert_within_error([measure[name][0] / measure[name][1] for measure in measures], expected, 0.01)
    scores = [model.score([[0]], [[0, 0, 1, 0, 0] * 2], seed=seed)[0] / -10 for seed in range(30)]
    assert_within_error(scores, 0.500871, 0.02)


@torch.no_grad()
def test_a_zero_head_starts_near_log_v():
    model = tiny(SigmaContinuous, block_size=B, self_conditioning=0)
    total, count = model.measures(whole_batch(documents(*[chat([], random_tokens(40, i)) for i in range(150)])))[
        "bound"
    ]
    assert float(total / count) == pytest.approx(math.log(model.backbone.vocab_size), rel=0.05)


def test_the_shape_rises_from_0_to_1_and_its_slope_is_autograds():
    schedule, t = TanhSchedule(-3, 6), torch.linspace(0, 1, 21, dtype=torch.float64, requires_grad=True)
    bend(schedule)
    levels = schedule(t)
    assert levels.gamma[[0, -1]].tolist() == pytest.approx([-3, 6], abs=1e-12)
    assert (levels.shape.diff() > 0).all()
    assert_close(levels.slope, torch.autograd.grad(levels.gamma.sum(), t)[0])


def spied(model, batch):
    """The losses, and the draws that they came from."""
    return model(batch), model._draw(batch, model.cut(batch.whole))[0]


def chats(model):
    eos = model.tokenizer.eos_token_id
    return documents(*[chat(random_tokens(3, i), [*random_tokens(5 + i, i), eos]) for i in range(8)])


def test_the_routed_gradients_are_autograds_of_the_mean_and_of_the_second_moment():
    model = sigma_model(susreg=SUSReg(weight=0))
    text, geometry = chats(model), model.denoiser.geometry
    losses, draws = spied(model, whole_batch(text))
    descend_the_bound = [geometry.schedule.endpoints, geometry.embeddings, model.denoiser.from_latent.weight]
    shape = [geometry.schedule.a, geometry.schedule.b, geometry.schedule.c]
    routed = torch.autograd.grad(losses["loss"], descend_the_bound + shape)

    terms, _ = model.terms(text, draws)
    R, tokens = (draws.t == 0).double(), B * len(draws.t)
    mean = model.prior() + (R @ terms.cross_entropy / 0.1 + (1 - R) @ terms.diffusion / 0.9) / tokens
    second_moment = ((1 - R) * draws.conditional) @ (terms.diffusion / B) ** 2 * B / 0.9 / tokens
    assert_close(losses["block_diffusion"], mean.float())
    expected = torch.autograd.grad(mean, descend_the_bound, retain_graph=True) + torch.autograd.grad(
        second_moment, shape
    )
    assert_close(routed, expected, atol=1e-5, rtol=1e-3)


def test_training_the_shape_lowers_the_variance_and_leaves_the_mean():
    model, text = coin_model((-3, 14)), coin_text(200)
    schedule, blocks = model.denoiser.geometry.schedule, model.cut(coin_text(8000))

    @torch.no_grad()
    def diffusion_terms():
        t = (torch.arange(8000) + 0.5) / 8000
        draws = model.likelihood_draws(blocks, t, torch.randn(8000, 5, 16, generator=torch.Generator().manual_seed(0)))
        return model.terms(coin_text(8000), draws)[0].diffusion / 5

    before, optimizer = diffusion_terms(), torch.optim.Adam([schedule.a, schedule.b, schedule.c], lr=0.05)
    for step in range(60):
        optimizer.zero_grad()
        model(whole_batch(text, step))["loss"].backward()
        optimizer.step()
    after = diffusion_terms()
    assert after.var() < 0.7 * before.var()
    for terms in (before, after):
        assert_within_error(terms, 0.500393, 0.03)


def test_the_extra_cross_entropy_reaches_the_network_but_not_the_schedule_or_the_bound():
    gradients, reported = [], []
    for weight in (1.0, 5.0):
        model = sigma_model(cross_entropy_weight=weight)
        losses = model(whole_batch(chats(model)))
        losses["loss"].backward()
        gradients.append(
            ([p.grad for p in model.denoiser.geometry.schedule.parameters()], model.denoiser.head.weight.grad)
        )
        reported.append(losses["block_diffusion"])
    assert_close(gradients[0][0], gradients[1][0])
    assert all(gradient.abs().max() > 0 for gradient in gradients[0][0])
    assert not torch.allclose(gradients[0][1], gradients[1][1])
    assert_close(reported, [sigma_model()(whole_batch(chats(model)))["block_diffusion"]] * 2)


def test_with_the_extra_cross_entropy_the_schedules_gradient_is_unbiased():
    text, gradients = coin_text(200), {0: [], 3: []}
    for weight, found in gradients.items():
        model = coin_model((0, 2), cross_entropy_weight=weight)
        for seed in range(40):
            loss = model(whole_batch(text, seed))["loss"]
            schedule = model.denoiser.geometry.schedule
            endpoints, shape = torch.autograd.grad(loss, [schedule.endpoints, schedule.b])
            found.append(torch.cat([endpoints, shape.sum()[None]]))
    for difference in (torch.stack(gradients[3]) - torch.stack(gradients[0])).T:
        assert_within_error(difference, 0, 0.02)


@pytest.mark.parametrize("window", [None, 3])
@torch.no_grad()
def test_the_terms_follow_the_formulas_with_self_conditioning_dropout_and_a_cut_answer(window):
    model = sigma_model("mistral", {"sliding_window": window} if window else None)
    prompt, reply, plain, E = random_tokens(3), random_tokens(10), stock(model), unit_embeddings(model)
    text = documents(chat(prompt, reply))
    yes, no = True, False
    draws = Draws(
        model.cut(text),
        torch.tensor([0.3, 0.6, 0.5]),
        torch.randn(3, B, 16),
        torch.tensor([yes, no, yes]),
        torch.tensor([yes, no, no]),
    )
    terms, _ = model.terms(text, draws)
    if window:
        plain.model.register_forward_pre_hook(slide(window), with_kwargs=True)
    for index, (gamma, slope) in enumerate(zip(terms.levels.gamma, terms.levels.slope, strict=True)):
        prefix, targets = prompt + reply[: B * index], reply[B * index :][:B]
        signal = torch.cat([E[targets], torch.zeros(B - len(targets), 16)])
        z = torch.sigmoid(-gamma).sqrt() * signal.double() + torch.sigmoid(gamma).sqrt() * draws.noise[index].double()
        estimate = dense_logits(model, plain, prefix, z, gamma).softmax(-1) @ E if index == 0 else None
        logits = dense_logits(model, plain, prefix, z, gamma, estimate, conditional=index != 1)[: len(targets)]
        cross_entropy = torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum")
        diffusion = slope * torch.exp(-gamma) * (logits.softmax(-1) @ E - E[targets]).square().sum() / 2
        assert_close(
            [terms.cross_entropy[index], terms.diffusion[index]],
            [cross_entropy.double(), diffusion],
            atol=1e-4,
            rtol=1e-4,
        )


def slide(window):
    def hook(_, args, kwargs):
        positions = kwargs["position_ids"][0]
        kwargs["attention_mask"] = kwargs["attention_mask"].masked_fill(positions[:, None] - positions >= window, -1e30)
        return args, kwargs

    return hook


def test_the_loss_adds_its_terms_and_switches_its_weight_after_two_thirds(monkeypatch):
    model = sigma_model(cross_entropy_weight=2)
    text = chats(model)
    lengths = text.lengths.tolist()
    labels = text.token_ids.masked_fill(~text.supervised, -100).split(lengths)
    parts = [
        stock(model)(ids[None], labels=y[None]).loss * (y >= 0).sum()
        for ids, y in zip(text.token_ids.split(lengths), labels, strict=True)
    ]
    for progress, weight in ((0.66, 1.0), (0.67, 0.3)):
        monkeypatch.setattr(SigmaContinuous, "progress", progress)
        terms = model(whole_batch(text))
        assert_close(terms["ar"], sum(parts) / text.supervised.sum())
        expected = (
            terms["ar"] + weight * terms["block_diffusion"] + 2 * terms["cross_entropy"] + 0.005 * terms["susreg"]
        )
        assert_close(terms["loss"], expected)


def test_the_draws_have_their_stated_shares():
    model = coin_model((0, 6), self_conditioning=0.25)
    _, draws = spied(model, whole_batch(documents(*[chat([], [0] * 10)] * 1000)))
    assert (draws.t == 0).sum() == 2000 * module.RECONSTRUCTION_SHARE == 200
    assert float(draws.conditional.float().mean()) == pytest.approx(0.9, abs=0.02)
    assert float(draws.self_conditioned[draws.conditional].float().mean()) == pytest.approx(0.25, abs=0.04)
    assert not draws.self_conditioned[~draws.conditional].any()


def test_shares_add_up_to_the_step_and_each_makes_two_passes_even_if_empty():
    model, passes = sigma_model(cross_entropy_weight=1), []
    text = chats(model)
    whole = model(whole_batch(text))["loss"]
    model.backbone.transformer.model.norm.register_forward_hook(lambda *_: passes.append(1))
    shares = [model(Batch(text, share, 0))["loss"] for share in (range(3), range(3, 3), range(3, 8))]
    assert len(passes) == 6
    assert_close(sum(shares), whole)
    torch.autograd.grad(shares[1], list(model.parameters()), retain_graph=True)  # fails if any is unused
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (sum(shares), whole)]
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_candidates_share_their_draws_and_the_context_is_read_once():
    model, context, continuation, widths = sigma_model(), random_tokens(40), random_tokens(6), []
    model.backbone.register_forward_pre_hook(lambda _, args: widths.append(len(args[0])))
    scores = model.score([context] * 3, [continuation, random_tokens(3), continuation], draws=2, reconstruction_draws=1)
    assert widths == [40 + 12, 12, B + 12, 12, 12, 12, 12, 12, B + 12, 12]
    assert_close(scores[0], scores[2])


def test_embed_is_that_of_the_causal_stream():
    model, text = sigma_model(), random_tokens(7)
    assert_close(model.embed([text])[0], stock(model).model(torch.tensor([text]))[0][0].mean(0), atol=1e-4, rtol=1e-4)


def test_a_batch_with_no_documents_has_no_loss():
    assert sigma_model(susreg=SUSReg(weight=0))(whole_batch(Documents.from_lists([], [])))["loss"] == 0
