import hashlib
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoTokenizer

from lit_dlm.data import word_problems
from lit_dlm.data.chat.codec import Codec
from lit_dlm.data.word_problems import LOSSES, build_tokenizer, generate


@pytest.fixture(scope="module")
def splits():
    return {split: generate(split) for split in ("train", "val", "test")}


def problem(row):
    """The start and the signed changes, read from the question alone."""
    (_, start), *events = re.findall(r"(\w+) (\d+)", row["question"])
    return int(start), *(-int(amount) if verb in LOSSES else int(amount) for verb, amount in events)


def test_the_splits_have_their_sizes_and_share_no_arithmetic(splits):
    train, val, test = ({problem(row) for row in rows} for rows in splits.values())
    assert (len(splits["train"]), len(val), len(test)) == (40_000, 256, 512)
    assert len(train | val | test) == len(train) + len(val) + len(test)


def test_every_answer_works_through_its_question_within_0_to_19(splits):
    for row in splits["train"][:2000] + splits["test"]:
        value, *changes = problem(row)
        *steps, conclusion = row["answer"].split(" , ")
        assert 2 <= len(changes) <= 4
        for change, step in zip(changes, steps, strict=True):
            assert step.replace(" ", "") == f"{value}{change:+}={value + change}"
            value += change
            assert 0 <= value <= 19
        assert re.findall(r"\d+", conclusion) == [str(value)] * 2
        assert conclusion.endswith(f" #### {value}")


def test_conclusions_come_in_three_lengths(splits):
    assert len({len(row["answer"].split(" , ")[-1].split()) for row in splits["test"]}) == 3


def test_the_test_problems_are_the_same_on_every_machine(splits):
    # Pinned: reported accuracies refer to these rows.
    assert hashlib.sha256(json.dumps(splits["test"]).encode()).hexdigest()[:16] == "7b679283a43175fe"


def test_each_word_is_one_token(splits, codec):
    texts = [text for row in splits["test"] for text in row.values()]
    lengths = [len(ids) for ids in codec.encode_texts(texts, special_tokens=True)]
    assert lengths == [len(text.split()) for text in texts]


# All but surrogates. `st.text()` takes seconds to build its table of them.
CHARACTERS = (st.integers(0, 0xFF) | st.integers(0x100, 0xD7FF) | st.integers(0xE000, 0x10FFFF)).map(chr)


@settings(derandomize=True, deadline=None, database=None)
@given(text=st.lists(CHARACTERS | st.sampled_from(["Ann", "1", "12", " ", "pens", "é", "\n"])).map("".join))
def test_any_text_comes_back_as_it_was(codec, text):
    assert codec.decode(codec.encode_text(text, special_tokens=True)) == text


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama", "mistral"])
def test_the_tokenizer_survives_being_saved_beside_a_model(family, splits, codec, tmp_path):
    build_tokenizer().save_pretrained(tmp_path)
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    loaded = Codec(AutoTokenizer.from_pretrained(tmp_path), stop_token_ids=[])
    assert len(loaded.tokenizer) == len(codec.tokenizer)
    assert loaded.stop_token_ids == codec.stop_token_ids
    assert loaded.tokenizer.mask_token is None
    for text in [row["question"] + row["answer"] for row in splits["val"]] + ["Größe\n 😀 123"]:
        assert loaded.encode_prompt(text) == codec.encode_prompt(text)
        assert loaded.decode(loaded.encode_prompt(text)) == text


def test_the_hard_settings_pattern_takes_every_wording_and_no_mixture_of_them():
    rows = word_problems.generate("val", word_problems.TASKS["word_problems_hard"])
    assert all(re.fullmatch(row["answer_pattern"], row["answer"]) for row in rows)
    hard = word_problems.TASKS["word_problems_hard"]
    row = word_problems._put_in_words((7, 5, -3), type("First", (), {"random": lambda _: 0.0})(), hard)
    assert row["question"] == "Ann has 7 pens , buys 5 , loses 3 . how many ?"
    for answer, valid in [
        ("12 = 7 + 5 , loses 3 , 9 pens remain , so Ann has 9 pens #### 9", True),
        ("Ann buys 5 , so has 12 , 12 - 3 = 9 , 9 pens remain #### 9", True),
        ("12 + 7 = 5 , 12 - 3 = 9 , 9 pens remain #### 9", False),
        ("7 + 5 = 12 , 12 - 3 = 9 , that Ann has 9 pens #### 9", False),
    ]:
        assert bool(re.fullmatch(row["answer_pattern"], answer)) == valid
