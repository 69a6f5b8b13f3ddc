"""The target reads a long document in passes, and only the states that the rounds need are kept."""

import pytest
import torch
from torch.testing import assert_close

from benchmarks.measuring import peak_megabytes
from lit_dlm.data.batching.batch import Documents
from lit_dlm.methods.dlite import Distillation, SingleStage, target_states
from lit_dlm.methods.dlite.rounds import Examples, Wanted
from tests.methods.dlite.drafters import drafter_for
from tests.tiny import chat, documents, random_tokens, whole_batch

PLAIN = documents(chat([1], random_tokens(6)), chat(random_tokens(40), random_tokens(33)), chat([2], random_tokens(9)))
BRANCHING = Documents(PLAIN.token_ids, PLAIN.supervised, PLAIN.lengths, shared=torch.tensor([0, 0, 45]))


def test_the_states_of_passes_over_a_cache_are_those_of_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(target_states, "TOKENS_PER_PASS", 16)
    (model, plain), widths = drafter_for(tmp_path, history=5), []
    model.backbone.register_forward_pre_hook(lambda _, args: widths.append(len(args[0])))
    wanted, in_windows = (torch.arange(len(PLAIN.token_ids)) % every == 0 for every in (3, 4))
    states = model._reader(PLAIN, Wanted(wanted, in_windows))
    assert (sum(widths), max(widths)) == (90, 15)
    texts = PLAIN.token_ids.split(PLAIN.lengths.tolist())
    logits = torch.cat([plain(text[None]).logits[0] for text in texts])[wanted]
    assert_close(plain.lm_head(states.features[:, -1]), logits, atol=1e-4, rtol=1e-4)
    first_layer = torch.cat([plain(text[None], output_hidden_states=True).hidden_states[1][0] for text in texts])
    assert_close(states.history[:, 0], first_layer[in_windows], atol=1e-4, rtol=1e-4)
    scored = PLAIN.supervised[wanted]
    assert_close(states.log_normaliser[scored], logits.logsumexp(-1)[scored], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("text", [PLAIN, BRANCHING], ids=["plain", "branching"])
@pytest.mark.parametrize(("history", "cache"), [(0, 0), (5, 0), (5, 1), ("all", 0)])
def test_the_loss_is_that_on_the_states_of_all_tokens(tmp_path, monkeypatch, text, history, cache):
    model = drafter_for(tmp_path, history=history, anchors=2, recipe=SingleStage("stable"), feature_cache_gb=cache)[0]
    batch, weights = whole_batch(text), list(model.drafter.parameters())
    rounds, totals = model._rounds(batch)
    whole = target_states.TargetReader(model.backbone, model.drafter.taps, 0)(text)
    examples = Examples.of(text, rounds, model.drafter.window)
    expected = model._predict(model.drafter, examples, whole).loss("stable") @ examples.weights / totals.weight
    gradients = torch.autograd.grad(expected, weights)
    monkeypatch.setattr(target_states, "TOKENS_PER_PASS", 16)
    for _ in range(1 + cache):
        found = model(batch)["loss"]
        assert_close((found, torch.autograd.grad(found, weights)), (expected, gradients), atol=1e-4, rtol=1e-3)
    in_rounds, in_windows = examples.thinned(model.drafter.window)[0]
    assert in_rounds.sum() <= 1 + len(rounds.anchors) * (1 + model.draft_length)
    assert history == "all" or in_windows.sum() <= 1 + len(rounds.anchors) * (1 + history)


@pytest.mark.slow
@pytest.mark.parametrize("teacher_window", [0, 2048], ids=["no teacher", "a teacher whose windows cover the text"])
def test_at_ten_times_the_length_the_peak_grows_by_little_more_than_the_targets_cache(
    tmp_path, monkeypatch, teacher_window
):
    monkeypatch.setattr(target_states, "TOKENS_PER_PASS", 64)
    config = {"num_hidden_layers": 24, "max_position_embeddings": 8192, "hidden_size": 64, "head_dim": 32}
    recipe = Distillation(teacher_window=teacher_window) if teacher_window else SingleStage()
    model = drafter_for(tmp_path, config=config, feature_count=12, anchors=8, recipe=recipe)[0]
    if teacher_window:
        model.teacher = model._network(teacher_window)
        monkeypatch.setattr(type(model), "stage", "teacher")
    sizes = model.backbone.transformer.config

    def peak(length):
        batch = whole_batch(documents(chat([1], random_tokens(length - 1))))
        return peak_megabytes(lambda: model(batch)["loss"].backward())

    keys_and_values = 2 * 24 * sizes.num_key_value_heads * sizes.head_dim * 4 * (5120 - 512) / 1e6
    assert peak(5120) - peak(512) < 1.25 * keys_and_values
