"""Sources that are Python objects. What they should give comes from the same rows in a file."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from datasets import Dataset, DatasetDict
from jsonargparse import ArgumentParser
from lightning.pytorch import LightningModule, Trainer

from lit_dlm.data.chat.codec import Codec
from lit_dlm.data.module import DataModule
from lit_dlm.data.word_problems import EOS, build_tokenizer
from lit_dlm.errors import UserError

PAIRS = [{"question": f"q{i} é", "answer": f"a{i}", "source": "web", "weight": 1} for i in range(20)]
CHATS = [[{"role": "user", "content": f"q{i}"}, {"role": "assistant", "content": "a"}] for i in range(20)]
FORMS = {
    "list": list,
    "tuple": tuple,
    "Dataset": Dataset.from_list,
    "Dataset of arrays": lambda rows: Dataset.from_list(rows).with_format("numpy"),
    "DataFrame": pd.DataFrame,
    "DataFrame of arrays": lambda rows: Dataset.from_list(rows).to_pandas(),
}


def everything(attached, source, **settings):
    data = attached(train=source, val=source, test=source, predict=source, **settings)
    return data.fingerprint(), data.prompts("test"), data.prompts("predict")


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("rows", [PAIRS, [{"messages": chat} for chat in CHATS]], ids=["pairs", "chats"])
def test_rows_give_the_tokens_and_questions_of_their_file(form, rows, attached, write):
    assert everything(attached, form(rows)) == everything(attached, Path(write(rows)))


def test_a_list_of_messages_is_a_conversation(attached, write):
    assert everything(attached, CHATS) == everything(attached, write([{"messages": chat} for chat in CHATS]))


def test_a_string_is_a_document_to_train_on_and_a_line_of_prompts(attached, write, tmp_path):
    texts = ["one two", " three ", "see a.txt"]
    (tmp_path / "a.txt").write_text("\n".join(texts))
    on_disk = attached(train=write([{"text": text} for text in texts]), predict=tmp_path / "a.txt")
    for given in (texts, Dataset.from_dict({"text": texts})["text"]):
        data = attached(train=given, predict=given)
        assert (data.fingerprint(), data.prompts("predict")) == (on_disk.fingerprint(), on_disk.prompts("predict"))


def test_a_datasets_transform_is_applied(attached, codec):
    rows = Dataset.from_list([{"text": "x"}]).with_transform(lambda batch: {"text": [t * 2 for t in batch["text"]]})
    assert codec.decode(attached(val=rows).val_documents().token_ids) == "xx"


def test_the_cache_follows_the_content_and_not_the_object(attached, codec, tmp_path):
    rows = [{"text": "x"}]
    for given in (rows, Dataset.from_list(rows)):
        attached(val=given).val_documents()
    assert len(list(tmp_path.glob("cache/*/"))) == 1
    rows[0]["text"] = "y"
    assert codec.decode(attached(val=rows).val_documents().token_ids) == "y"


def test_rows_whose_mapped_field_is_called_source_are_no_mixture(attached, write):
    rows, fields = [{"source": f"q{i}", "target": "a"} for i in range(5)], {"prompt": "source", "answer": "target"}
    assert everything(attached, rows, fields=fields) == everything(attached, write(rows), fields=fields)


def test_a_mixture_takes_rows_and_paths_as_its_sources(attached, write):
    def fingerprint(*sources):
        return attached(train=[{"source": source, "weight": 1 + i} for i, source in enumerate(sources)]).fingerprint()

    files = write(PAIRS[:5], "a.jsonl"), write(PAIRS[5:10], "b.jsonl"), write(PAIRS[10:], "c.jsonl")
    assert fingerprint(PAIRS[:5], Dataset.from_list(PAIRS[5:10]), Path(files[2])) == fingerprint(*files)


def circular():
    row = {"text": "a"}
    row["self"] = row
    return row


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"body": "a"}, "no known fields"),
        (None, "a row must be a dict, a string or a list of messages, not null"),
        (np.arange(2), r"a row must be .*, not \[0, 1\]"),
        ({"text": b"a"}, "`text` must be text"),
        (circular(), "the row is nested more than 100"),
    ],
)
def test_a_bad_row_is_named_by_its_setting_and_number(row, cause, attached):
    rows = [{"text": "a"}, row, {"text": "b"}]
    with pytest.raises(UserError, match=rf"^data\.train, row 2: {cause}"):
        attached(train=rows).load_training_data()
    with pytest.raises(UserError, match=rf"^data\.train\[0\], row 2: {cause}"):
        attached(train=[{"source": rows}]).load_training_data()
    errors = [question.error for question in attached(predict=rows).prompts("predict")]
    assert [error and error.partition(":")[0] for error in errors] == [None, "data.predict, row 2", None]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (DatasetDict(test=Dataset.from_list(PAIRS)), r"one of its splits, as in dataset\['test'\]"),
        (Dataset.from_list(PAIRS).to_iterable_dataset(), r"list\(dataset.take\(n\)\)"),
        (torch.utils.data.TensorDataset(torch.ones(2)), "TensorDataset: give a path, a datasets.Dataset or a list"),
        (torch.utils.data.DataLoader(PAIRS), "DataLoader: give a path, a datasets.Dataset or a list"),
        (iter(PAIRS), "give a path"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns of one name"),
        (["a.jsonl", "misspelt/folder"], "lists names of sources"),
        ([Path("a")], "lists names of sources"),
        (["hub:me/set:train"], "lists names of sources"),
        ([{"source": "a.jsonl", "weight": 1, "text": "body"}], "an entry has `source`"),
        ([{"source": "a.jsonl", "weight": 1}, {"text": "a"}], "an entry has `source`"),
    ],
)
def test_what_is_neither_rows_nor_a_source_is_told_what_to_be(given, message):
    with pytest.raises(UserError, match=rf"^data\.train.*{message}"):
        DataModule(train=given)


def test_the_settings_are_what_a_parser_dumps():
    given = {"train": [{"source": "a", "weight": 1, "fields": {"text": "b"}}], "val": "c", "token_budget": 1000}
    settings, parser = DataModule(**given).settings(), ArgumentParser()
    parser.add_class_arguments(DataModule, "data")
    dumped = yaml.safe_load(parser.dump(parser.parse_object({"data": given}), skip_unset=False))["data"]
    assert json.dumps(settings) == json.dumps(dumped)


def test_the_settings_have_a_path_as_text_and_no_rows():
    settings = DataModule([{"source": PAIRS}], val=Path("a"), test=PAIRS, cache_dir=Path("b")).settings()
    assert [settings[key] for key in ("val", "test", "cache_dir")] == ["a", None, "b"]
    assert settings["train"][0]["source"] is None


class Reader(LightningModule):
    """Notes the tokens that it is given."""

    context_length = 64

    def __init__(self, *words):
        super().__init__()
        (tokenizer := build_tokenizer()).add_tokens(list(words))
        self.codec = Codec(tokenizer, stop_token_ids=[])

    def validation_step(self, batch):
        self.seen = batch.whole.token_ids.tolist()


@pytest.mark.filterwarnings("ignore:.*LeafSpec")
def test_a_second_model_gets_the_tokens_of_its_own_tokenizer(tmp_path):
    data = DataModule(val=["xyz"], cache_dir=tmp_path)
    for model in (Reader(), Reader("xyz")):
        Trainer(logger=False, enable_progress_bar=False, accelerator="cpu").validate(model, data, verbose=False)
        assert model.seen == model.codec.tokenizer.encode(f"xyz{EOS}")
