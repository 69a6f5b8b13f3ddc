import shutil
from pathlib import Path

import pytest
import torch
from lightning import Trainer

import lit_dlm
from lit_dlm import Autoregressive, BlockDLM, DataModule, DLiteDrafter, SigmaContinuous, UserError, callbacks
from lit_dlm.callbacks import Ablation, BlockSizeAblation, HalfLifeAblation, KVWindowAblation, SUSRegAblation
from lit_dlm.callbacks.study import check_studies
from lit_dlm.methods.block_dlm import UniformMasking
from lit_dlm.methods.dlite import SequentialHead, SingleStage
from lit_dlm.methods.restoring import stored_config
from lit_dlm.storage.settings import check_classes
from tests.callbacks.runs import assert_same_weights, command, figures_in, last_values
from tests.cli.shell import curve, refused, run, weights
from tests.ranks.worker import execute
from tests.tiny import documents, random_tokens, tiny, whole_batch


def drafter(**settings):
    torch.manual_seed(0)
    return DLiteDrafter(
        "runs/lab-ar", feature_count=1, layers=1, head=SequentialHead(rank=8), recipe=SingleStage(), **settings
    )


MODELS = {
    "ar": lambda: tiny(Autoregressive),
    "dlm": lambda: tiny(BlockDLM),
    "uniform": lambda: tiny(BlockDLM, masking=UniformMasking()),
    "sigma": lambda: tiny(SigmaContinuous),
    "frozen": lambda: tiny(SigmaContinuous, freeze_geometry=True),
    "dlite": drafter,
    "no slots": lambda: drafter(composition="none", history=4),
}


def test_a_schedule_holds_each_value_or_goes_straight_to_the_next():
    held, straight = (HalfLifeAblation(schedule={4: 3.0, 0: 1.0}, interpolate=flag) for flag in (False, True))
    assert [held.value_at(step) for step in range(6)] == [1, 1, 1, 1, 3, 3]
    assert [straight.value_at(step) for step in range(6)] == [1, 1.5, 2, 2.5, 3, 3]


@pytest.mark.parametrize(
    ("model", "make", "message"),
    [
        ("ar", lambda: [BlockSizeAblation(4)], "Autoregressive has no setting 'block_size'"),
        ("dlm", lambda: [Ablation("masking.halflife", 1)], "Did you mean masking.half_life?"),
        ("uniform", lambda: [HalfLifeAblation(1)], "no setting 'masking.half_life'"),
        ("dlm", lambda: [HalfLifeAblation(schedule={0: 1, 9: 0})], "half_life must be positive"),
        ("dlm", lambda: [BlockSizeAblation(0)], "block_size must be at least 1"),
        ("dlm", lambda: [BlockSizeAblation("4")], "block_size must be int, not '4'"),
        ("dlm", lambda: [BlockSizeAblation(schedule={0: 2, 9: 4}, interpolate=True)], "must be int"),
        ("dlm", lambda: [BlockSizeAblation(schedule={5: 2})], "starts at step 0"),
        ("dlm", lambda: [BlockSizeAblation(2, {0: 2})], "both a value and a schedule"),
        ("dlm", lambda: [BlockSizeAblation()], "needs a value"),
        ("dlm", lambda: [BlockSizeAblation(decode={"treshold": [0.5]})], "Did you mean threshold?"),
        ("dlm", lambda: [HalfLifeAblation(decode=[2])], "threshold must be between 0 and 1"),
        ("dlm", lambda: [BlockSizeAblation(decode={"max_new_tokens": [None]})], "must be int, not None"),
        ("dlm", lambda: [BlockSizeAblation(decode={"stop_strings": [[7]]})], "stop_strings must be tuple"),
        ("dlm", lambda: [Ablation("masking", "lit_dlm.methods.block_dlm.UniformMasking")], "must be UniformMasking"),
        ("dlm", lambda: [BlockSizeAblation(2), Ablation("block_size", 4)], "both set block_size"),
        ("dlm", lambda: [Ablation("masking", "UniformMasking"), HalfLifeAblation(1)], "both set masking.half_life"),
        ("dlm", lambda: [Ablation("masking", "Uniform")], "must be UniformMasking or TiltedMasking"),
        ("dlm", lambda: [Ablation("optimizer.learning_rate", 0.1)], "cannot change during training"),
        ("sigma", lambda: [Ablation("latent_size", 4)], "cannot change during training"),
        ("sigma", lambda: [Ablation("prefix_dropout", 2)], "between 0 and 1"),
        ("sigma", lambda: [BlockSizeAblation(schedule={0: 8, 5: 2}, decode={"commit": [4]})], "more than the block"),
        ("frozen", lambda: [SUSRegAblation(1)], "geometry is frozen"),
        ("dlite", lambda: [Ablation("head.rank", 4)], "cannot change during training"),
        ("dlite", lambda: [KVWindowAblation(0, decode=[8])], "trained without history"),
        ("no slots", lambda: [KVWindowAblation(0)], "would see nothing"),
        ("no slots", lambda: [KVWindowAblation(decode=[0])], "would see nothing"),
        ("ar", lambda: [callbacks.Frontier()], "no threshold or steps"),
        ("sigma", lambda: [callbacks.BlockPositions()], "no masked blocks"),
        ("dlm", lambda: [callbacks.DraftPositions()], "needs a drafter"),
        ("dlm", lambda: [callbacks.EmbeddingGeometry()], "no latent embeddings"),
        ("dlm", lambda: [callbacks.NoiseSchedule()], "no learned noise schedule"),
        ("dlite", lambda: [callbacks.WeightDrift()], "trains no attention or MLP"),
    ],
)
def test_what_does_not_fit_is_refused_before_training(lab, model, make, message):
    module, data = MODELS[model](), DataModule("train.jsonl")
    data.attach(module.codec, module.context_length, 0)
    with pytest.raises(UserError, match=message.replace("?", r"\?")):
        check_studies(Trainer(callbacks=make(), logger=False), module, data)


def test_a_refusal_is_one_line_and_claims_no_folder(lab, capsys):
    assert "BlockDLM has no setting 'susreg.weight'" in refused(
        command("dlm", "wrong", ("SUSRegAblation", {"value": 1})), capsys
    )
    assert not Path("wrong/run.json").exists()


def test_a_stored_config_may_name_only_the_public_callbacks():
    for name in [study.__name__ for study in vars(callbacks).values() if hasattr(study, "on_fit_start")]:
        check_classes({"class_path": f"lit_dlm.callbacks.{name}"}, trust_classes=False)
    for name in ("Grid", "log_scalars"):
        with pytest.raises(UserError, match="trust"):
            check_classes({"class_path": f"lit_dlm.callbacks.{name}"}, trust_classes=False)
    with pytest.raises(UserError, match="trust"):
        check_classes({"class_path": "lit_dlm.callbacks.runtime.checkpoint.LastCheckpoint"}, trust_classes=False)


def test_a_value_trains_as_the_setting_does_and_its_grid_measures_as_test_does(lab):
    ablation = ("BlockSizeAblation", {"value": 2, "decode": {"block_size": [1, 3], "threshold": [0]}})
    run(command("dlm", "ablated", ablation, flags="--data.val prompts.jsonl"))
    run(command("dlm", "direct", flags="--model.block_size 2 --data.val prompts.jsonl"))
    assert_same_weights("ablated", "direct")
    assert lit_dlm.load("ablated").block_size == 2
    run("test --ckpt_path direct --model.sampler.block_size 3 --model.sampler.threshold 0 --output three.json")
    logged = last_values("ablated", "decode/")
    assert logged["tpf/block_size=1,threshold=0"] == 1
    for name in ("tpf", "accuracy", "new_tokens"):
        assert logged[f"{name}/block_size=3,threshold=0"] == pytest.approx(figures_in("three.json")[name])
    assert [path.name for path in Path("ablated").rglob("*.ckpt")] == ["last.ckpt"]


def test_a_schedule_resumes_exactly_and_is_what_is_stored(lab, capsys):
    both = [
        ("HalfLifeAblation", {"schedule": {0: 1.0, 4: 0.2}, "interpolate": True}),
        ("BlockSizeAblation", {"schedule": {0: 2, 1: 3, 3: 8}}),
    ]
    run(command("dlm", "whole", *both))
    assert curve("whole", "ablation/block_size") == {1: 2, 2: 3, 3: 3, 4: 8}
    assert curve("whole", "ablation/masking.half_life") == pytest.approx({1: 1, 2: 0.8, 3: 0.6, 4: 0.4})

    assert execute("cut", command("dlm", "cut", *both), "signalled 15 2")["status"] == 143
    stored = stored_config("cut/checkpoints/last.ckpt")["init_args"]
    assert (stored["block_size"], stored["masking"]["init_args"]["half_life"]) == (3, pytest.approx(0.8))
    run("fit --ckpt_path cut")
    assert_same_weights("whole", "cut")

    shutil.rmtree("cut/model")  # as after a kill between the last checkpoint and the model
    run(command("dlm", "cut", *both, ("WeightDrift", {})))
    assert lit_dlm.load("cut").block_size == 8
    assert "another ablation of masking.half_life" in refused(command("dlm", "cut", both[1]), capsys)


def test_a_window_that_shrinks_to_nothing_leaves_a_history_free_drafter(lab):
    ablation = ("KVWindowAblation", {"schedule": {0: 0, 1: "all", 3: 0}, "decode": [0, 4]})
    run(command("dlite", "shrunk", ablation, flags="--model.recipe SingleStage"))
    assert not [name for name in weights("shrunk") if "history" in name]
    for name in ("shrunk", "shrunk/checkpoints/last.ckpt"):
        assert lit_dlm.load(name).history == 0
    assert last_values("shrunk", "decode/tau/").keys() == {"history=0", "history=4"}


def test_a_window_that_opens_again_has_the_saved_weights(lab):
    (saved := drafter(history=4)).save("windowed")
    again = lit_dlm.load("windowed", history=0)
    again.change("history", 4)
    torch.testing.assert_close(again.drafter.state_dict(), saved.drafter.state_dict())


@pytest.mark.parametrize(("built", "window"), [(0, 3), (8, 3), (8, 0), (3, "all")])
def test_a_changed_window_trains_and_drafts_as_one_that_was_built_so(lab, built, window):
    changed, expected = drafter(history=built), drafter(history=window)
    changed.change("history", window)
    expected.load_state_dict(changed.state_dict(), strict=False)
    batch = whole_batch(documents((random_tokens(12), [False] * 6 + [True] * 6)))
    torch.testing.assert_close(changed(batch)["loss"], expected(batch)["loss"])

    def drafts(model, **settings):
        session, seen = model.session(max_new_tokens=12, **settings), []
        hook = model.drafter.register_forward_hook(lambda *call: seen.append(call[2]))
        session.generate(random_tokens(10))
        hook.remove()
        return seen

    changed.change("history", 5)
    torch.testing.assert_close(drafts(changed, history=window), drafts(expected))
