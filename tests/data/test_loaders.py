import json
import subprocess
import sys
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from lit_dlm.data.chat.codec import Codec
from lit_dlm.data.module import DataModule
from lit_dlm.data.word_problems import build_tokenizer
from lit_dlm.seeds import derive_seed

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker|fork|LeafSpec|returned None)")

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}


def numbered(count):
    return [{"question": f"q{i}", "answer": "a"} for i in range(count)]


def listed(documents):
    return [ids.tolist() for ids in documents.token_ids.split(documents.lengths.tolist())]


def placed(data, rank=0, world_size=1, accumulation=1, step=0):
    data.trainer = SimpleNamespace(
        global_rank=rank,
        world_size=world_size,
        accumulate_grad_batches=accumulation,
        global_step=step,
        overfit_batches=0,
        strategy=None,
    )
    return data


def stream(data, count):
    return [(listed(batch.local), batch.seed) for batch in islice(data.train_dataloader(), count)]


@pytest.fixture
def sources(write):
    return {"train": write(numbered(10)), "val": write(numbered(3), "val.jsonl")}


@pytest.mark.parametrize("batch_size", [3, 25])
def test_each_epoch_is_a_new_order_of_all_examples_whatever_the_batch_size(batch_size, attached, sources):
    seen = [d for documents, _ in stream(attached(**sources, batch_size=batch_size), 10) for d in documents]
    epochs = [seen[:10], seen[10:20], seen[20:30]]
    assert all(sorted(epoch) == sorted(listed(attached(val=sources["train"]).val_documents())) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    assert seen[:30] == [documents[0] for documents, _ in stream(attached(**sources, batch_size=1), 30)]


def test_the_seed_sets_the_order_and_each_steps_noise(attached, sources):
    first, second = (stream(attached(**sources, seed=seed), 2) for seed in (1, 2))
    assert first[0][0] != second[0][0]
    assert [seed for _, seed in first] == [derive_seed(1, "train", 0), derive_seed(1, "train", 1)]


@pytest.mark.parametrize(("world_size", "accumulation"), [(1, 2), (3, 1), (4, 2)])
@pytest.mark.parametrize("rows", [numbered(10), [{"text": "x" * i} for i in range(1, 30)]], ids=["chat", "text"])
def test_the_shares_of_a_step_add_up_to_it(world_size, accumulation, rows, attached, write):
    settings = {"train": write(rows), "batch_size": 5, "max_length": 16}
    [(whole, seed)] = stream(placed(attached(**settings), step=3), 1)
    ranks = [placed(attached(**settings), rank, world_size, accumulation, 3) for rank in range(world_size)]
    batches = [batch for data in ranks for batch in islice(data.train_dataloader(), accumulation)]
    assert [document for batch in batches for document in listed(batch.local)] == whole
    assert all((listed(batch.whole), batch.seed) == (whole, seed) for batch in batches)


def test_workers_change_neither_the_stream_nor_the_global_generator(attached, sources):
    alone, helped = (placed(attached(**sources, num_workers=n), accumulation=2, step=4) for n in (0, 2))
    state = torch.get_rng_state()
    assert stream(helped, 12) == stream(alone, 12)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("batch_size", "world_size", "accumulation"), [(8, 1, 1), (7, 3, 2), (999, 2, 1)])
def test_validation_sees_every_example_once_in_fixed_groups(batch_size, world_size, accumulation, attached, write):
    data = attached(val=write(numbered(257)), batch_size=batch_size, seed=batch_size)
    everything = listed(data.val_documents())
    loaders = [placed(data, rank, world_size, accumulation).val_dataloader() for rank in range(world_size)]
    assert len({len(loader) for loader in loaders} | {len(list(loader)) for loader in loaders}) == 1
    batches = [batch for loader in loaders for batch in loader]
    assert sorted(document for batch in batches for document in listed(batch.local)) == sorted(everything)
    most = -(-batch_size // (world_size * accumulation)) * max(map(len, everything))
    assert max(len(batch.local.token_ids) for batch in batches) <= most
    groups = {derive_seed("val", 0): everything[:256], derive_seed("val", 1): everything[256:]}
    assert all(listed(batch.whole) == groups[batch.seed] for batch in batches)


class Recorder(LightningModule):
    """Notes the batches that a real trainer hands it."""

    context_length = 64

    def __init__(self, fetch_early=False):
        super().__init__()
        self.codec = Codec(build_tokenizer(), stop_token_ids=[])
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.fetch_early = fetch_early
        self.seen = {"train": [], "val": [], "predict": []}

    def forward(self):
        return self.weight.sum()

    def training_step(self, batch):
        self.seen["train"].append((listed(batch.local), batch.seed))
        return self()

    def validation_step(self, batch):
        self.seen["val"] += listed(batch.local)

    def predict_step(self, question):
        self.seen["predict"].append(question.index)

    def configure_optimizers(self):
        if self.fetch_early:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("fetch_early", [False, True])
def test_a_resumed_trainer_goes_on_where_it_stopped(fetch_early, sources, attached, tmp_path, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    seen, checkpoint = [], None
    for steps in (2, 5):
        model = Recorder(fetch_early)
        trainer = Trainer(max_steps=steps, max_epochs=9, accumulate_grad_batches=2, **QUIET)
        data = DataModule(**sources, batch_size=3, cache_dir=str(tmp_path))
        trainer.fit(model, data, ckpt_path=checkpoint)
        trainer.save_checkpoint(checkpoint := tmp_path / "last.ckpt")
        seen += model.seen["train"]
    assert seen == stream(placed(attached(**sources, batch_size=3, seed=5), accumulation=2), 10)


def test_a_stream_that_began_before_the_step_was_restored_refuses_to_go_on(attached, sources):
    data = placed(attached(**sources))
    batches = iter(data.train_dataloader())
    next(batches)
    data.trainer.global_step = 7
    with pytest.raises(RuntimeError, match="before the checkpoint was restored"):
        next(batches)


def test_a_trainer_predicts_one_question_at_a_time(sources):
    model = Recorder()
    Trainer(**QUIET).predict(model, DataModule(predict=sources["val"]), return_predictions=False)
    assert model.seen["predict"] == [0, 1, 2]


@pytest.mark.slow
def test_two_real_ranks_get_their_own_shares_and_no_sampler(sources, attached, tmp_path):
    subprocess.run([sys.executable, __file__, *sources.values(), tmp_path], check=True, timeout=300)
    seen = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    for rank in range(2):
        expected = stream(placed(attached(**sources, batch_size=3), rank, 2), 4)
        assert [tuple(batch) for batch in seen[rank]["train"]] == expected
    assert sorted(seen[0]["val"] + seen[1]["val"]) == sorted(listed(attached(**sources).val_documents()))


if __name__ == "__main__":
    train, val, folder = sys.argv[1:]
    recorder = Recorder()
    options = {"max_steps": 4, "val_check_interval": 4, "num_sanity_val_steps": 0}
    two_ranks = Trainer(devices=2, strategy="ddp", use_distributed_sampler=True, **options, **QUIET)
    two_ranks.fit(recorder, DataModule(train, val, batch_size=3, cache_dir=folder))
    Path(folder, f"rank{two_ranks.global_rank}.json").write_text(json.dumps(recorder.seen))
    two_ranks.strategy.barrier()
