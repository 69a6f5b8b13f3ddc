"""A conversation whose answers branch off its history trains as its turns do apart."""

import pytest
import torch

from lit_dlm import DataModule, DLiteDrafter
from lit_dlm.data.batching.batch import Batch
from lit_dlm.methods.dlite import Distillation, SequentialHead
from tests.methods.dlite.drafters import VARIANTS, drafter_for, shaken
from tests.methods.dlite.targets import save_target
from tests.tiny import chat, documents, random_tokens, whole_batch

SLIDING_TARGET = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}


def replay(codec, name, answers):
    """A line of `answer` with random answers of these lengths, and its turns as documents, from the last."""
    messages, turns, expected = [], [], []
    for number, length in enumerate(answers):
        messages.append({"role": "user", "content": f"{name} asks {number}"})
        prompt, answer = codec.encode_prompt(messages), random_tokens(length, seed=number)
        turns.append({"text": "", "token_ids": answer, "stats": {"prompt_tokens": len(prompt)}})
        expected.insert(0, chat(prompt, answer))
        messages.append({"role": "assistant", "content": f"said {number}"})
    return {"input": {"messages": messages}, "turns": turns, "turns_left_out": 0}, expected


def shared_and_apart(model, tmp_path):
    made = [replay(model.codec, *one) for one in (("a", [9, 2, 1, 7]), ("bc", [5]), ("def", [3, 8]))]
    data = DataModule(val=[line for line, _ in made], cache_dir=str(tmp_path / "cache"))
    data.attach(model.codec, model.context_length, 0, branches=model.reads_branches)
    [batch] = data.val_dataloader()
    return batch.whole, documents(*(turn for _, turns in made for turn in turns))


def loss_and_gradients(model, batches):
    model.zero_grad()
    (loss := sum(model(batch)["loss"] for batch in batches)).backward()
    return loss, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


CASES = {name: (settings, None) for name, settings in VARIANTS.items()}
CASES["sliding target"] = {"history": 9}, SLIDING_TARGET
CASES["few anchors, D-PACE"] = {"anchors": 2, "position_weights": "dpace"}, None


@pytest.mark.slow_if(lambda case: case != "window")
@pytest.mark.parametrize("case", CASES)
def test_losses_gradients_and_measures_are_those_of_the_turns_apart(case, tmp_path):
    settings, config = CASES[case]
    model = shaken(drafter_for(tmp_path, config=config, **settings)[0])
    shared, apart = shared_and_apart(model, tmp_path)
    assert len(shared.token_ids) < 0.7 * len(apart.token_ids)
    expected = loss_and_gradients(model, [whole_batch(apart)])
    shares = [Batch(shared, share, 0) for share in (range(4), range(4, 4), range(4, 5), range(5, 7))]
    for batches in ([whole_batch(shared)], shares):
        torch.testing.assert_close(loss_and_gradients(model, batches), expected, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(model.measures(whole_batch(shared)), model.measures(whole_batch(apart)))


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["teacher", "warm_up"])
def test_a_teacher_sees_its_longer_window_of_the_trunk(stage, tmp_path, monkeypatch):
    model, _ = drafter_for(tmp_path, history=2, recipe=Distillation(teacher_window=11))
    model.teacher = model._network(11)
    monkeypatch.setattr(DLiteDrafter, "stage", stage)
    ours, expected = (loss_and_gradients(model, [whole_batch(one)]) for one in shared_and_apart(model, tmp_path))
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_branches_compile_as_one_graph(tmp_path):
    model, _ = drafter_for(tmp_path, history=5, layers=1)
    shared, apart = shared_and_apart(model, tmp_path)
    expected = loss_and_gradients(model, [whole_batch(apart)])
    model.torch_compile = True
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        torch.testing.assert_close(loss_and_gradients(model, [whole_batch(shared)]), expected, rtol=1e-3, atol=1e-4)


def test_the_feature_cache_keeps_a_branch_with_its_own_history(tmp_path, monkeypatch):
    """The branches of all conversations have the same tokens here."""
    model, _ = drafter_for(tmp_path, feature_cache_gb=1)
    made = [replay(model.codec, name, [6, 6]) for name in "ab"]
    data = DataModule(val=[line for line, _ in made], cache_dir=str(tmp_path / "cache"), batch_size=1)
    data.attach(model.codec, model.context_length, 0, branches=True)
    expected = [model(whole_batch(documents(*turns)))["loss"] for _, turns in made]
    for _ in range(2):
        losses = [model(whole_batch(batch.local))["loss"] for batch in data.val_dataloader()]
        torch.testing.assert_close(losses, expected)
        monkeypatch.setattr(model.backbone, "forward", None)


@pytest.mark.slow
def test_a_target_with_a_forward_of_its_own_gets_the_turns_apart(tmp_path):
    save_target(tmp_path / "target", "gemma2")
    model = DLiteDrafter(str(tmp_path / "target"), feature_count=2, layers=1, head=SequentialHead(8))
    given, apart = shared_and_apart(model, tmp_path)
    assert given.token_ids.equal(apart.token_ids)
    assert model(whole_batch(given))["loss"].isfinite()
