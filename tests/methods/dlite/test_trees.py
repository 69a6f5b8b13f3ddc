"""Trees of drafts, and chains that are cut by confidence."""

import math
from collections import Counter
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from scipy.stats import chisquare
from torch.testing import assert_close

from lit_dlm import Sampler
from lit_dlm.engine.stepping.tree import Tree
from lit_dlm.methods.dlite.decoding.trees import TreeStepper
from tests.methods.dlite.drafters import DSPARK, VARIANTS, K, draft_logits, drafter_for, greedy, predictions
from tests.tiny import sequence_law

# With so few tokens, an untrained drafter's forks are often right.
FEW = {"vocab_size": 5, "eos_token_id": None}
PROMPTS = [[0, 1, 2], [3, 1, 4, 1, 0, 2, 2, 3, 4] * 7, [4]]


def small_drafter(folder, family="qwen3", config=None, **settings):
    mask = {"mask_token_id": 4} if "mask_token_id" in settings else {}
    return drafter_for(folder, family, FEW | (config or {}), **settings | mask)


@pytest.fixture
def trees(monkeypatch):
    """Each round's trees, with the nodes that it kept."""
    seen, keep = [], Tree.keep

    def kept(cache, trees, paths):
        seen.extend(zip(trees, paths, strict=True))
        keep(cache, trees, paths)

    monkeypatch.setattr(Tree, "keep", kept)
    return seen


def test_a_fork_off_a_chain_repeats_its_start_and_what_does_not_fit_is_left_out():
    row = SimpleNamespace(tokens=[9], steering=None)
    paths = [(1,), (1, 2), (3,), (3, 4), (1, 5), (3, 6), (3, 4, 7), (3, 4, 8), (0,)]
    tree = Tree(row, paths, 9)
    assert (tree.tokens, tree.depths) == ([9, 1, 2, 3, 4, 7, 5, 3, 6, 0], [0, 1, 2, 1, 2, 3, 2, 1, 2, 1])
    assert tree.follow([3, 0, 0, 6, 0, 0, 0, 6, 2, 0]) == ([3, 6, 2], [0, 3, 8])
    assert Tree(row, paths, 9, may_fork=False).tokens == [9, 1, 2]


@pytest.mark.slow_if(lambda name: name not in ("DLite", "DSpark, one sliding layer"))
@pytest.mark.parametrize("name", VARIANTS)
def test_greedy_output_is_the_targets_and_so_are_the_next_rounds_drafts(tmp_path, name, trees):
    model, plain = small_drafter(tmp_path, "mistral", {"sliding_window": 6}, **VARIANTS[name])
    expected = [greedy(plain, prompt, 24) for prompt in PROMPTS]
    for options in (
        {"tree": 9, "prompt_match": 1},
        {"tree": 12, "adaptive": True, "prompt_match": 1},
        {"min_confidence": 0.05},
    ):
        assert [r.token_ids for r in model.generate(PROMPTS, max_new_tokens=24, **options)] == expected
    trees.clear()
    hidden = []
    hook = model.drafter.register_forward_hook(lambda _, __, output: hidden.append(output[0].clone()))
    assert model.generate(PROMPTS[1:2], max_new_tokens=24, tree=20)[0].token_ids == expected[1]
    model.drafter.register_forward_hook(lambda _, __, output: hidden.append(output))
    hook.remove()
    assert any(nodes != list(range(len(nodes))) for _, nodes in trees[:-1])
    anchors = [len(PROMPTS[1]) + sum(len(nodes) for _, nodes in trees[:index]) for index in range(len(trees))]
    predictions(model, PROMPTS[1] + expected[1] + [0] * K, anchors)
    assert_close(torch.stack(hidden[:-1]), hidden[-1], atol=2e-4, rtol=1e-3)


def test_samples_have_the_targets_law(tmp_path):
    model, plain = small_drafter(tmp_path, config={"initializer_range": 0.1})
    prompt, count, sampling = [0, 1, 2, 1], 1500, {"temperature": 0.9, "top_k": 4}
    results = model.generate(
        [prompt] * count, max_new_tokens=3, seed=0, batch_size=250, tree=4, prompt_match=1, **sampling
    )
    seen, law = Counter(tuple(r.token_ids) for r in results), sequence_law(plain, prompt, 3, **sampling)
    assert set(seen) <= set(law)
    assert chisquare([seen[key] for key in law], [count * p for p in law.values()]).pvalue > 0.01
    assert 0.05 < sum(r.stats.forwards == 2 for r in results) / count < 0.95


@pytest.mark.parametrize("request_settings", [{}, {"repetition_penalty": 1.5, "logprobs": 2}])
def test_a_seed_gives_the_targets_own_samples_whatever_the_trees(tmp_path, request_settings):
    model, settings = small_drafter(tmp_path)[0], {"temperature": 2.0, "seed": 1, "max_new_tokens": 20}
    expected = model.generate(PROMPTS, sampler=Sampler(), **settings, **request_settings)
    for options in ({"tree": 10, "prompt_match": 1}, {"tree": 6, "adaptive": True}, {"min_confidence": 0.1}):
        found = model.generate(PROMPTS, **settings, **request_settings, **options)
        assert [r.token_ids for r in found] == [r.token_ids for r in expected]
        for ours, theirs in zip(found, expected, strict=True) if request_settings else ():
            assert [x.logprob for x in ours.logprobs] == pytest.approx([x.logprob for x in theirs.logprobs], abs=1e-4)


def test_a_tree_holds_the_likeliest_paths_that_leave_the_greedy_chain_once(tmp_path, trees):
    model = small_drafter(tmp_path, draft_length=3)[0]
    text = PROMPTS[0] + model.generate(PROMPTS[:1], max_new_tokens=2, tree=8)[0].token_ids[:1]
    chances = {}
    for path in product(range(5), repeat=3):
        scores = draft_logits(model, [*text, *path], [3])[0].log_softmax(-1)
        for depth in range(1, 4):
            if sum(int(scores[index].argmax()) != path[index] for index in range(depth)) <= 1:
                chances[path[:depth]] = sum(float(scores[index, path[index]]) for index in range(depth))
    roots = sorted((path for path in chances if len(path) == 1), key=chances.get)
    likeliest = sorted(
        (path for path in chances if path[0] != roots[0][0]), key=chances.get, reverse=True
    )  # a beam of 4
    assert list(trees[0][0].ranks) == likeliest[: len(trees[0][0].ranks)]
    assert len(trees[0][0].tokens) == 9


def test_the_confidence_head_cuts_a_chain_where_its_product_falls_below_the_threshold(tmp_path):
    model = small_drafter(tmp_path, **DSPARK)[0]
    with torch.no_grad():
        model.drafter.head.confidence.weight.zero_()
        model.drafter.head.confidence.bias.fill_(math.log(0.8 / 0.2))
    for threshold, length in ((0.4, 4), (0.6, 2), (0.7, 1)):
        [result] = model.generate(PROMPTS[:1], max_new_tokens=9, min_confidence=threshold)
        record = result.stats.speculation["drafter"]
        assert record.proposed == [record.rounds] * length
    assert list(model.generate(PROMPTS[:1], max_new_tokens=9, min_confidence=0.9)[0].stats.speculation) == ["none"]


@pytest.mark.parametrize(("drafted", "source"), [((1,), "prompt"), ((0,), "drafter")])
def test_a_match_may_be_longer_than_k_and_is_credited_with_what_the_drafter_lacked(
    tmp_path, monkeypatch, drafted, source
):
    """The target says only 0. The match is 0 and then 2s."""
    model = small_drafter(tmp_path)[0]
    monkeypatch.setattr(TreeStepper, "grow", lambda _, rows: [{drafted: -9.0} for _ in rows])
    prompt = [1, 3, 0, 0, *[2] * 12, 1, 3]
    [result] = model.generate([prompt], max_new_tokens=3, tree=10, prompt_match=3, logit_bias={0: 99})
    [(name, record)] = result.stats.speculation.items()
    assert (name, record.accepted) == (source, [1] + [0] * 9)
