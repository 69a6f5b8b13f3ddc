import logging
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import pytest
from lightning.pytorch import Trainer

from lit_dlm.data.batching import training_data
from lit_dlm.data.module import DataModule
from lit_dlm.data.word_problems import EOS
from lit_dlm.errors import UserError
from lit_dlm.training.steps import planned_steps

pytestmark = pytest.mark.usefixtures("small_shards")


def word(number):
    """Three letters, and so three tokens."""
    return "".join("qwxzjkvy"[number >> shift & 7] for shift in (0, 3, 6))


@pytest.fixture
def mixed(write):
    """Texts of 16 tokens with EOS, which fill a window each, and chats of 8 tokens."""
    texts = write([{"body": word(i) + "x" * 12, "messages": "unread"} for i in range(400)], "texts.jsonl")
    chats = write([{"question": word(i), "answer": "q"} for i in range(40)], "chats.jsonl")
    train = [{"source": texts, "weight": 0.75, "text_field": "body"}, {"source": chats, "weight": 0.25}]
    return {"train": train, "max_length": 16, "batch_size": 10}


def listed(documents):
    return [tuple(ids.tolist()) for ids in documents.token_ids.split(documents.lengths.tolist())]


def seen(data, steps):
    return [document for batch in islice(data.train_dataloader(), steps) for document in listed(batch.local)]


def test_weights_are_shares_of_tokens_and_only_the_small_source_repeats(attached, mixed, caplog):
    caplog.set_level(logging.INFO, "lit_dlm")
    # A step is 6 texts and 4 chats, or 128 tokens. Of the chats, 4 are held out.
    data = attached(**mixed, token_budget=18 * 128)
    assert planned_steps(Trainer(logger=False), data) == 18
    counts = Counter(seen(data, 18))
    assert Counter((len(document), count) for document, count in counts.items()) == {(16, 1): 108, (8, 2): 36}
    assert "chats.jsonl: 25.0% of the training tokens; it is smaller than that, and repeats for 2.00" in caplog.text
    assert not counts.keys() & set(listed(data.val_documents()))


@pytest.mark.parametrize("budget", [1, 290, 1000, 3333])
def test_a_source_that_is_read_in_part_never_repeats_within_the_budget(budget, attached, mixed):
    data = attached(**mixed, token_budget=budget)
    texts = [document for document in seen(data, data.budget_steps) if len(document) == 16]
    assert len(set(texts)) == len(texts)
    # The chats, the texts' share of the budget and of one more step, and the rest of a shard.
    assert data.train_examples <= 36 + 0.75 * (budget / 16 + 10) + 2 + 24


def test_the_ranks_divide_the_same_steps_of_a_mixture(attached, mixed):
    whole = seen(attached(**mixed), 3)[20:]
    shares = []
    for rank in range(4):
        data = attached(**mixed)
        data.trainer = SimpleNamespace(
            global_rank=rank, world_size=4, accumulate_grad_batches=2, global_step=2, overfit_batches=0, strategy=None
        )
        shares += seen(data, 2)
    assert shares == whole


def test_the_lowest_limit_sets_the_steps_and_there_must_be_one(attached, mixed):
    data = attached(**mixed, token_budget=1280.0)
    assert (data.token_budget, type(data.token_budget)) == (1280, int)
    assert [planned_steps(Trainer(max_steps=steps, logger=False), data) for steps in (3, 30)] == [3, 10]
    with pytest.raises(UserError, match=r"or data\.token_budget"):
        planned_steps(Trainer(logger=False), attached(**mixed))


def test_validation_takes_from_each_source_by_its_share(attached, mixed):
    assert Counter(attached(**mixed, val_size=3).val_documents().lengths.tolist()) == {16: 2, 8: 2}


def test_the_fingerprint_follows_the_shares_and_a_list_of_one_is_its_source(attached, mixed):
    def fingerprint(*weights):
        train = [entry | {"weight": weight} for entry, weight in zip(mixed["train"], weights, strict=True)]
        return attached(**mixed | {"train": train}).fingerprint()

    assert fingerprint(0.7, 0.3) == fingerprint(7, 3) != fingerprint(3, 7)
    chats = mixed["train"][1]
    assert attached(train=[chats]).fingerprint() == attached(train=chats["source"]).fingerprint()


def test_statistics_come_from_all_of_a_small_source_and_a_fixed_sample_of_more(attached, mixed, monkeypatch, caplog):
    def sample(**settings):
        return [document for piece in attached(**settings).train_documents() for document in listed(piece)]

    caplog.set_level(logging.INFO, "lit_dlm")
    monkeypatch.setattr(training_data, "SAMPLE_TOKENS", 640)
    assert len(set(sample(train=mixed["train"][1]["source"]))) == 36
    assert "sample" not in caplog.text
    assert sample(**mixed, seed=1) == sample(**mixed, seed=2)
    assert Counter(map(len, sample(**mixed))) == {16: 30, 8: 20}
    assert "a fixed sample of 50 examples" in caplog.text


def test_a_text_field_is_read_alone_and_a_null_one_is_counted(attached, write, codec, caplog):
    rows = [{"code": "xy", "text": "no"}, {"code": None}]
    data = attached(train=[{"source": write(rows), "text_field": "code"}], val=write([{"text": "z"}], "val.jsonl"))
    assert codec.tokenizer.decode(next(data.train_documents()).token_ids) == f"xy{EOS}"
    assert "1 row(s) left out" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"), [({"body": "a"}, 'no field "code".*"body"'), ({"code": []}, "`code` must")]
)
def test_a_row_without_its_text_field_is_refused(row, message, attached, write):
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        attached(train=[{"source": write([{"code": "a"}, row]), "text_field": "code"}]).load_training_data()


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ([], "empty list"),
        (["a.jsonl"], "an entry has `source`"),
        ([{"source": "a", "wieght": 1}], "an entry has `source`"),
        ([{"source": "a", "weight": 0}], "weight of a must be a positive number, not 0"),
        ([{"source": "a", "weight": 1}, {"source": "b"}], "weight of b must be a positive number, not null"),
        ([{"source": "a", "weight": 1}] * 2, "lists a twice"),
    ],
)
def test_a_bad_mixture_is_refused_by_its_cause(train, message):
    with pytest.raises(UserError, match=message):
        DataModule(train=train)
