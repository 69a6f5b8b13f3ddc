"""Every lossless mode of a model that drafts for itself, against stock transformers."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from lit_dlm import BlockDLM, Sampler, UserError
from lit_dlm.methods.block_dlm import CausalPrefix, SelfSpeculativeSampler
from lit_dlm.methods.sigma import SpeculativeSampler
from tests.methods.sigma.models import sigma_model
from tests.tiny import masked_logits, random_tokens, sequence_law, stock, tiny

B = 4
PROMPTS = [random_tokens(length) for length in (3, 18, 1)]
TWO, ONE = SelfSpeculativeSampler(), SelfSpeculativeSampler(one_pass=True)


def joint(config=None, **settings):
    return tiny(BlockDLM, "mistral", config, block_size=B, attention=CausalPrefix(), sampler=TWO, **settings)


def adapted(config=None):
    model = joint(config, draft_rank=2)
    for weight in model.adapters.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return model


MODES = {
    "autoregressive": (joint, Sampler()),
    "two passes": (joint, TWO),
    "one pass": (joint, ONE),
    "adapters, two passes": (adapted, TWO),
    "adapters, one pass": (adapted, ONE),
    "sigma, one pass": (lambda config=None: sigma_model("mistral", config), SpeculativeSampler(one_pass=True)),
}


def greedy(model, prompt, count):
    return stock(model).generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, -count:].tolist()


def favour(model, tokens):
    """Leave only these tokens a chance, in both streams, so that a random model's drafts often stand."""
    heads = [model.backbone.transformer.lm_head, *([model.denoiser.head] if hasattr(model, "denoiser") else [])]
    with torch.no_grad():
        rows = heads[0].weight[tokens[0]].clone()
        for head in heads:
            head.weight *= 1e-3
            head.weight[tokens[0]], head.weight[tokens[1]] = rows, -rows
    return model


@pytest.mark.slow_if(lambda mode, config: config or mode not in ("one pass", "adapters, two passes"))
@pytest.mark.parametrize("config", [None, {"sliding_window": 5}])
@pytest.mark.parametrize("mode", MODES)
def test_greedy_tokens_are_those_of_transformers(mode, config):
    build, sampler = MODES[mode]
    model = favour(build({"tie_word_embeddings": False, **(config or {})}), (11, 12))
    results = model.generate(PROMPTS, sampler=sampler, max_new_tokens=15, batch_size=2)
    assert [result.token_ids for result in results] == [greedy(model, prompt, 15) for prompt in PROMPTS]
    if mode != "autoregressive":
        rounds = [result.stats.speculation["self"] for result in results]
        assert 0 < sum(sum(one.accepted) for one in rounds) < sum(sum(one.proposed) for one in rounds)
    # The next turn starts from the keys that these rounds left.
    longer = PROMPTS[1] + results[1].token_ids + [5]
    [again] = model.generate([longer], sampler=sampler, max_new_tokens=4)
    assert again.stats.reused_tokens >= 32
    assert again.token_ids == greedy(model, longer, 4)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_samples_have_the_law_of_transformers(mode):
    build, sampler = MODES[mode]
    model, prompt = favour(build({"tie_word_embeddings": False}), (11, 12)), random_tokens(3)
    settings = {"temperature": 3.0, "top_k": 2}
    results = model.generate([prompt] * 800, sampler=sampler, batch_size=100, max_new_tokens=4, seed=0, **settings)
    seen, law = Counter(tuple(one.token_ids) for one in results), sequence_law(stock(model), prompt, 4, **settings)
    assert set(seen) <= set(law)
    assert chisquare([seen[key] for key in law], [800 * p for p in law.values()]).pvalue > 0.001
    assert mode == "autoregressive" or any(sum(one.stats.speculation["self"].accepted) for one in results)


@pytest.mark.slow_if(lambda shift, window: shift or window)
@pytest.mark.parametrize(("shift", "window"), [(False, None), (True, None), (False, 5)])
@pytest.mark.parametrize("one_pass", [False, True])
def test_drafts_are_those_of_a_block_of_masks_after_the_text_that_stands(one_pass, shift, window):
    model = favour(joint({"tie_word_embeddings": False, "sliding_window": window}, token_shift=shift), (11, 12))
    prompt, plain, count = PROMPTS[1], stock(model), 24
    text = prompt + greedy(model, prompt, count + 2 * B)

    def standing(start):
        """Of the drafts of the block at `start`."""
        index = torch.arange(start + B)
        visible = ((index[:, None] >= index) | (index[:, None] >= start)) & (index[:, None] - index < (window or 99))
        best = masked_logits(plain, text[:start] + [model.mask_token_id] * B, visible).argmax(-1)
        return int((best[start + 1 - shift :][: B - 1] == torch.tensor(text[start + 1 : start + B])).cumprod(0).sum())

    length, accepted = len(prompt) + one_pass, []
    while length < len(prompt) + count:
        accepted.append(standing(length - one_pass))
        length += accepted[-1] + 2 - one_pass
    [result] = model.generate([prompt], one_pass=one_pass, max_new_tokens=count)
    assert len(set(accepted)) > 1
    assert result.stats.speculation["self"].accepted == [sum(n > i for n in accepted) for i in range(B - 1)]
    assert result.stats.forwards == (1 + len(accepted) if one_pass else 2 * len(accepted))


@pytest.mark.slow
def test_sigma_drafts_alike_in_one_pass_and_in_two():
    model, drafts = sigma_model(), []
    logits = model.denoiser.logits
    model.denoiser.logits = lambda *args: drafts.append(logits(*args)) or drafts[-1]
    for one_pass in (False, True):
        model.generate([PROMPTS[1]], sampler=SpeculativeSampler(one_pass=one_pass, max_new_tokens=1, seed=0))
    torch.testing.assert_close(*drafts, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("one_pass", [False, True])
def test_blocks_of_one_the_contexts_end_and_penalties_leave_the_tokens_as_they_are(one_pass):
    model = favour(joint({"tie_word_embeddings": False, "max_position_embeddings": 29}), (11, 12))
    for size, options in ((1, {}), (7, {}), (B, {"frequency_penalty": 0.5})):
        sampler = SelfSpeculativeSampler(one_pass=one_pass, block_size=size)
        found, expected = (model.generate(PROMPTS, sampler=one, **options) for one in (sampler, Sampler()))
        assert [one.token_ids for one in found] == [one.token_ids for one in expected]


def test_one_pass_has_one_denoising_step():
    with pytest.raises(UserError, match="one_pass needs draft_steps 1"):
        SpeculativeSampler(one_pass=True, draft_steps=2)
