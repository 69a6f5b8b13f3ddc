import math
import shutil

import pytest
import torch
from lightning import Callback, Trainer
from torch.testing import assert_close

import lit_dlm
from lit_dlm import AdamW, Autoregressive, DataModule, DLiteDrafter, UserError
from lit_dlm.data.batching.batch import Batch
from lit_dlm.methods.dlite import Distillation, DraftSampler, SequentialHead, SingleStage
from lit_dlm.methods.dlite.network import Taps
from lit_dlm.methods.dlite.rounds import Examples, Rounds, draw_rounds
from tests.methods.dlite.drafters import VARIANTS, K, drafter_for, greedy
from tests.tiny import chat, documents, random_tokens, tiny, whole_batch, write_rows

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}


def test_features_are_the_first_the_last_and_evenly_spaced_layers_of_transformers(tmp_path):
    assert Taps.spread(30, 6, with_history=False).layers == [0, 6, 12, 17, 23, 29]
    model, plain = drafter_for(tmp_path, feature_count=3)
    text = random_tokens(6)
    expected = plain(torch.tensor([text]), output_hidden_states=True)
    for fused in (True, False):
        if not fused:
            model.backbone._current_snapshot = lambda _: None
        states = model._reader(documents(chat([], text)))
        assert_close(states.features, torch.stack(expected.hidden_states[1:], dim=2)[0], atol=1e-4, rtol=1e-4)
        assert torch.equal(states.best, expected.logits[0].argmax(-1))


def test_anchors_lie_in_answers_and_a_round_is_cut_at_its_first_unsupervised_label():
    text = documents(chat([1, 2], [3, 4, 5], [6], [7, 8]), chat([], [9, 10, 11]))
    anchors, weights = draw_rounds(text, 3, 99, torch.Generator())
    assert text.token_ids[anchors].tolist() == [3, 4, 7, 10]
    assert_close(weights, torch.tensor([[1, math.exp(-1 / 4), 0], *[[1, 0, 0]] * 3]))
    drawn = [
        text.token_ids[draw_rounds(text, 3, 1, torch.Generator().manual_seed(s)).anchors].tolist() for s in range(30)
    ]
    assert {tuple(tokens) for tokens in drawn} == {(3, 10), (4, 10), (7, 10)}


def test_dpace_weighs_a_label_by_the_prefixes_that_need_it_and_divides_by_the_rounds(tmp_path):
    model = drafter_for(tmp_path, position_weights="dpace", vocabulary_size=200)[0]
    batch = whole_batch(documents(chat([1, 2], random_tokens(7)), chat([3], random_tokens(3))))
    rounds, _ = model._rounds(batch)
    ours = model._predict(model.drafter, Examples.of(batch.whole, rounds), model._reader(batch.whole))
    lengths, expected = rounds.weights.count_nonzero(-1).tolist(), 0
    for losses, labels in zip(ours.cross_entropy().split(lengths), ours.labels.split(lengths), strict=True):
        q = [
            0.5 + 0.5 * math.exp(-loss.item()) * (label >= 0).item() for loss, label in zip(losses, labels, strict=True)
        ]
        expected += sum(math.prod(q[: m + 1]) * losses[j] for j in range(len(q)) for m in range(j, len(q)))
    assert (len(lengths), 0 < (ours.labels < 0).sum() < len(ours.labels)) == (8, True)
    found, expected, weight = model(batch)["loss"], expected / 8, model.drafter.placeholders
    assert_close((found, torch.autograd.grad(found, weight)), (expected, torch.autograd.grad(expected, weight)))


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
@torch.no_grad()
def test_the_targets_states_from_the_anchor_on_do_not_reach_its_round(tmp_path, settings):
    model = drafter_for(tmp_path, **settings)[0]
    text, rounds = documents(chat([], random_tokens(20))), Rounds(torch.tensor([9, 10, 11]), torch.ones(3, K))
    states = model._reader(text)

    def changed_rounds(positions):
        features, history = states.features.clone(), states.history.clone()
        for changed in (features[positions], history[positions]):
            changed += torch.randn_like(changed)
        before, after = (
            model._predict(model.drafter, Examples.of(text, rounds), s).features.view(3, -1)
            for s in (states, states._replace(features=features, history=history))
        )
        return (before != after).any(-1).tolist()

    assert changed_rounds(slice(10, None)) == [False, False, True]
    window = {0: [False] * 3, 5: [True, True, False], "all": [True] * 3}[model.history]
    assert changed_rounds(slice(0, 6)) == window


@pytest.mark.parametrize("loss", ["ce", "kl", "stable"])
def test_the_losses_follow_their_formulas_under_a_draft_vocabulary(tmp_path, loss):
    model, plain = drafter_for(tmp_path, vocabulary_size=150, recipe=SingleStage(loss))
    model.vocabulary.copy_(2 * torch.arange(150))
    text = chat(random_tokens(3), random_tokens(6))
    found, batch = model(whole_batch(documents(text))), whole_batch(documents(text))
    ours = model._predict(model.drafter, Examples.of(batch.whole, model._rounds(batch)[0]), model._reader(batch.whole))
    places = [(anchor, i) for anchor in range(3, 8) for i in range(K) if anchor + i < 8]
    p = plain(torch.tensor([text[0]])).logits[0].softmax(-1)[[anchor + i for anchor, i in places]]
    q = torch.zeros_like(p).index_copy(1, model.vocabulary, model.drafter.head.out(ours.features).softmax(-1))
    weights, likelihood = (
        torch.tensor([math.exp(-i / 4) for _, i in places]),
        q.gather(1, p.argmax(-1, keepdim=True))[:, 0],
    )
    ce, inside = (
        torch.where(likelihood > 0, -likelihood.log(), 0),
        p[:, model.vocabulary] / p[:, model.vocabulary].sum(-1, keepdim=True),
    )
    expected = {
        "ce": ce,
        "kl": (inside * (inside / q[:, model.vocabulary]).log()).sum(-1),
        "stable": 0.1 * ce + (p - q).abs().sum(-1),
    }
    assert_close(found["loss"], weights @ expected[loss] / weights.sum(), atol=1e-4, rtol=1e-4)
    assert 0 < found["outside_vocabulary"] == pytest.approx(float(weights @ (likelihood == 0).float() / weights.sum()))


@pytest.mark.parametrize("history", [0, 5])
def test_shares_add_up_and_one_with_no_anchor_gives_zero_and_all_gradients(tmp_path, history):
    model = drafter_for(tmp_path, history=history, anchors=2)[0]
    text = documents(chat([1], random_tokens(7)), chat([1, 2], [3]), chat([4, 5], random_tokens(5)))
    shares = [model(Batch(text, share, 0))["loss"] for share in (range(1), range(1, 1), range(1, 2), range(2, 3))]
    assert_close(sum(shares), model(whole_batch(text))["loss"])
    for empty in shares[1:3]:
        assert empty == 0
        torch.autograd.grad(empty, list(model.drafter.parameters()))


def test_the_feature_cache_saves_the_targets_passes_within_its_bound(tmp_path):
    model, widths = drafter_for(tmp_path, feature_cache_gb=3000e-9)[0], []
    model.backbone.register_forward_pre_hook(lambda _, args: widths.append(len(args[0])))
    batch = whole_batch(documents(chat([1], random_tokens(7)), chat([2], random_tokens(8))))
    assert_close(model(batch), model(batch))
    assert widths == [17, 9]


def test_overfitting_one_sequence_gives_a_tau_near_k_plus_one(tmp_path):
    model, plain = drafter_for(tmp_path, head=SequentialHead(32), feature_cache_gb=1)
    prompt = random_tokens(4)
    answer = greedy(plain, prompt, 1 + 4 * (K + 1))
    batch, optimizer = whole_batch(documents(chat(prompt, answer))), torch.optim.Adam(model.drafter.parameters(), 0.01)
    for _ in range(80):
        optimizer.zero_grad()
        model(batch)["loss"].backward()
        optimizer.step()
    record = model.generate([prompt], max_new_tokens=len(answer))[0].stats.speculation["drafter"]
    assert record.tokens / record.rounds == K + 1


def data_in(folder, answer="is {} pens"):
    return DataModule(
        train=write_rows(folder / "rows.jsonl", [{"prompt": str(i), "answer": answer.format(i)} for i in range(20)])
    )


class Watch(Callback):
    """By step, which parts have changed, and the rate."""

    def __init__(self):
        self.changed, self.rates = [], []

    def on_before_backward(self, trainer, model, loss):
        self.before = {name: value.clone() for name, value in model.state_dict().items()}

    def on_train_batch_end(self, trainer, model, *_):
        names = [name for name, value in model.state_dict().items() if not torch.equal(value, self.before[name])]
        self.changed.append({"head" if name.startswith("drafter.head") else name.split(".")[0] for name in names})
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])
        if trainer.global_step == 3:
            assert_close(model.drafter.head.state_dict(), model.teacher.head.state_dict())


def test_each_stage_trains_its_own_part_and_the_student_stages_share_a_schedule(tmp_path):
    optimizer = AdamW(learning_rate=0.01, min_lr_ratio=0.5, warmup_ratio=0)
    model, watch = (
        drafter_for(tmp_path, recipe=Distillation(2, 1, 2, teacher_window=4), optimizer=optimizer)[0],
        Watch(),
    )
    Trainer(max_steps=5, callbacks=[watch], **QUIET).fit(model, data_in(tmp_path))
    assert watch.changed == [{"teacher"}, {"teacher"}, {"drafter"}, {"drafter", "head"}, {"drafter", "head"}]
    assert watch.rates == pytest.approx([0.01, 0.005, 0.01, 0.0075, 0.005])
    assert sum(parameter.numel() for parameter in model.teacher.parameters()) == 0


def test_a_drafter_for_a_tied_target_is_stored_without_it_and_loads_only_with_it(tmp_path):
    model = drafter_for(tmp_path, config={"tie_word_embeddings": True}, recipe=Distillation(), vocabulary_size=3)[0]
    trainer = Trainer(max_steps=4, **QUIET)
    trainer.fit(model, data_in(tmp_path, "pens pens pens ab ab {}"))
    assert set(model.tokenizer.convert_ids_to_tokens(model.vocabulary.tolist())) < {"pens ", "a", "b", "Ġ"}
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    model.save(tmp_path / "model")
    assert not (tmp_path / "model" / "model.safetensors").exists()
    assert not any(name.startswith("backbone") for name in torch.load(tmp_path / "last.ckpt")["state_dict"])
    shutil.move(tmp_path / "target", tmp_path / "moved")
    tiny(Autoregressive, "llama", {"num_hidden_layers": 3}).save(tmp_path / "other")
    for name in (tmp_path / "model", tmp_path / "last.ckpt"):
        loaded = lit_dlm.load(name, target=str(tmp_path / "moved"), device="cpu")
        assert_close(loaded.drafter.state_dict(), model.drafter.state_dict())
        assert torch.equal(loaded.vocabulary, model.vocabulary)
        with pytest.raises(UserError, match=r"set model\.target"):
            lit_dlm.load(name)
        with pytest.raises(UserError, match="trained for another target"):
            lit_dlm.load(name, target=str(tmp_path / "other"))


def test_too_many_features_and_data_without_anchors_are_named(tmp_path):
    with pytest.raises(UserError, match="feature_count is 12, but the target has only 3 layers"):
        DLiteDrafter("builtin:qwen3")
    rows = [{"prompt_token_ids": [i], "token_ids": [5], "text": "&"} for i in range(20)]
    with pytest.raises(UserError, match="nothing to draft"):
        Trainer(max_steps=1, **QUIET).fit(
            drafter_for(tmp_path)[0], DataModule(train=write_rows(tmp_path / "one.jsonl", rows))
        )


def test_training_a_saved_drafter_further_starts_its_teacher_from_it(tmp_path):
    first = drafter_for(tmp_path, recipe=Distillation(), optimizer=AdamW(learning_rate=1e-9))[0]
    first.save(tmp_path / "model")
    again = lit_dlm.load(tmp_path / "model", device="cpu")
    Trainer(max_steps=4, **QUIET).fit(again, data_in(tmp_path))
    assert_close(again.drafter.state_dict(), first.drafter.state_dict())


def test_a_run_with_a_tied_target_goes_on_with_more_steps_and_never_returns_to_its_teacher(tmp_path):
    def fit(steps, **settings):
        optimizer = AdamW(learning_rate=0.01, min_lr_ratio=0, warmup_ratio=0)
        model = drafter_for(tmp_path, config={"tie_word_embeddings": True}, recipe=Distillation(), optimizer=optimizer)[
            0
        ]
        trainer = Trainer(max_steps=steps, callbacks=[watch] if settings else [], **QUIET)
        trainer.fit(model, data_in(tmp_path), **settings)
        return trainer

    watch = Watch()
    fit(4).save_checkpoint(tmp_path / "last.ckpt")
    fit(11, ckpt_path=tmp_path / "last.ckpt")
    assert watch.changed[:-1] == [{"drafter", "head"}] * 6
    assert watch.rates == pytest.approx([0.005 * (1 + math.cos(math.pi * step / 8)) for step in range(2, 9)])


def test_a_target_that_is_not_autoregressive_and_a_sampler_that_does_not_fit_are_refused_at_once(tmp_path):
    tiny(lit_dlm.BlockDLM).save(tmp_path / "dlm")
    with pytest.raises(UserError, match="cannot be a target"):
        DLiteDrafter(str(tmp_path / "dlm"))
    with pytest.raises(UserError, match="trained for 4"):
        drafter_for(tmp_path, sampler=DraftSampler(draft_length=9))
