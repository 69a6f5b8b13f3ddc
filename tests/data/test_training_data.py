import json
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_dlm.data.chat.codec import Codec
from lit_dlm.data.module import DataModule
from lit_dlm.data.token_cache import writing
from lit_dlm.data.token_cache.shards import pack
from lit_dlm.data.word_problems import EOS, build_tokenizer
from lit_dlm.errors import UserError


def pairs(count, answer="a"):
    return [{"question": f"q{i}", "answer": answer} for i in range(count)]


def texts(documents, codec):
    return [codec.tokenizer.decode(ids) for ids in documents.token_ids.split(documents.lengths.tolist())]


def one_epoch(data, codec):
    data.batch_size = data.train_examples
    return texts(next(iter(data.train_dataloader())).whole, codec)


def windows(data, codec):
    data.batch_size = 1
    return [texts(batch.local, codec) for batch in data.val_dataloader()]


def test_only_the_answer_and_its_stop_token_are_supervised(attached, write, codec):
    documents = attached(val=write([{"prompt": "xy", "completion": 42}])).val_documents()
    assert texts(documents, codec) == [f"<|user|>xy{EOS}<|assistant|>42{EOS}"]
    assert documents.supervised.tolist() == [False] * 5 + [True] * 3


def test_alpaca_is_chat_although_it_has_a_text_field(attached, write, codec):
    row = {"instruction": "q", "input": "", "output": "a", "text": "### Instruction: q ### Response: a"}
    assert texts(attached(val=write([row])).val_documents(), codec) == [f"<|user|>q{EOS}<|assistant|>a{EOS}"]


def test_plain_text_is_packed_into_windows_of_separate_documents(attached, write, codec):
    data = attached(val=write([{"text": "ab"}, {"text": "cdefghijk"}, {"text": "lm"}]), max_length=5)
    assert windows(data, codec) == [[f"ab{EOS}", "cd"], ["efghi"], [f"jk{EOS}", "lm"], [EOS]]
    assert data.val_documents().supervised.all()


def test_windows_shrink_to_the_context_and_say_so(attached, write, codec, caplog):
    data = attached(val=write([{"text": "abcdefg"}]), max_length=100, context_length=4)
    assert windows(data, codec) == [["abcd"], [f"efg{EOS}"]]
    assert "windows hold 4 tokens" in caplog.text


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=8), st.integers(1, 9))
def test_packing_equals_dealing_out_the_tokens_one_by_one(lengths, window):
    edges, expected = np.cumsum([0, *lengths]), []
    for token in range(sum(lengths)):
        if token % window == 0:
            expected.append([])
        if token % window == 0 or token in edges:
            expected[-1].append([])
        expected[-1][-1].append(token)
    cuts, offsets = pack(edges, window)
    documents = [list(range(start, stop)) for start, stop in pairwise(cuts)]
    assert [documents[first:stop] for first, stop in pairwise(offsets)] == expected


@pytest.mark.parametrize(("rows", "val_size", "held"), [(2, 256, 1), (59, 256, 5), (59, 3, 3)])
def test_a_tenth_is_held_out_but_at_least_one_and_at_most_val_size(rows, val_size, held, attached, write):
    data = attached(train=write(pairs(rows)), val_size=val_size)
    assert (len(data.val_documents().lengths), data.train_examples) == (held, rows - held)


def test_the_held_out_part_depends_on_neither_the_seed_nor_the_order(attached, write, codec):
    first, second = (
        attached(train=write(pairs(40)), seed=1),
        attached(train=write(pairs(40)[::-1], "b.jsonl")),
    )
    assert set(texts(first.val_documents(), codec)) == set(texts(second.val_documents(), codec))


def test_no_copy_of_a_held_out_example_stays_in_training(attached, write, codec, caplog):
    data = attached(train=write(pairs(30) * 2))
    train, val = one_epoch(data, codec), texts(data.val_documents(), codec)
    assert (len(train), len(val), set(train) & set(val)) == (54, 3, set())
    assert "left out 3 document(s)" in caplog.text


def test_no_copy_of_a_held_out_text_stays_in_training_however_it_is_packed(attached, write, codec):
    letters = "abcdefghij"
    data = attached(train=write([{"text": letter * 4} for letter in letters * 3]), max_length=7)
    train, val = ("".join(part).replace(EOS, "") for part in (one_epoch(data, codec), *windows(data, codec)))
    assert len(val) == 4
    assert sorted(train) == sorted(letters.replace(val[0], "") * 12)


def test_one_long_text_is_divided_without_losing_a_token(attached, tmp_path, codec):
    text = "".join(map(chr, range(33, 127)))
    (tmp_path / "book.txt").write_text(text)
    data = attached(train=str(tmp_path / "book.txt"), max_length=8)
    train, val = one_epoch(data, codec), texts(data.val_documents(), codec)
    assert all(document in text + EOS for document in train + val)
    assert sorted("".join(train + val)) == sorted(text + EOS)


def test_the_documents_of_a_conversation_are_held_out_together(attached, write):
    tokenizer = build_tokenizer()
    tokenizer.chat_template = "{{ (messages | length + 1) // 2 }}" + tokenizer.chat_template
    codec = Codec(tokenizer, stop_token_ids=[])
    turns = [[{"role": "user", "content": letter}, {"role": "assistant", "content": "x"}] for letter in "ABC"]
    data = attached(train=write([{"messages": turn * 2} for turn in turns]), codec=codec)
    val = [text.split("<|user|>")[1][0] for text in texts(data.val_documents(), codec)]
    train = [text.split("<|user|>")[1][0] for text in one_epoch(data, codec)]
    assert val == [val[0]] * 2
    assert sorted(train + val) == list("AABBCC")


LONG = [*pairs(1), *pairs(1, "x" * 10), *pairs(1, "x" * 20), {"question": "x" * 9, "answer": "a"}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_length": 10}, r"line 2: the first of 3 .*max_length=10 .*has 26 .*--data.max_length 26"),
        ({"context_length": 20}, r"line 3: the first of 1 .*context of 20 .*at most 20"),
        ({"context_length": 20, "overlong": "truncate"}, r"line 3: .*context of 20"),
        ({"max_length": 3, "overlong": "truncate"}, "nothing to learn from within data.max_length=3"),
    ],
)
def test_overlong_examples_are_refused_with_the_settings_that_help(settings, message, attached, write):
    with pytest.raises(UserError, match=message):
        attached(train=write(LONG), **settings).load_training_data()


def test_an_example_far_beyond_the_context_is_refused_or_skipped_unrendered(attached, write, monkeypatch, caplog):
    common = {"val": write([*pairs(1), *pairs(1, "x" * 639)]), "max_length": 10, "context_length": 10}
    assert attached(**common, overlong="truncate").val_documents().lengths.tolist() == [7, 10]
    caplog.clear()
    render = Codec.render_exchange
    monkeypatch.setattr(Codec, "render_exchange", lambda *a: render(*a) if a[2] == "a" else pytest.fail("rendered"))
    with pytest.raises(UserError, match="line 2: the example has 641 characters"):
        attached(**common).val_documents()
    assert attached(**common, overlong="skip").val_documents().lengths.tolist() == [7]
    assert "1 example(s) skipped" in caplog.text
    assert "left out" not in caplog.text


@pytest.mark.parametrize(
    ("overlong", "lengths", "notes"),
    [
        ("truncate", [7, 10, 10], ["2 example(s) truncated", "1 example(s) skipped"]),
        ("skip", [7], ["3 example(s) skipped"]),
    ],
)
def test_what_is_cut_or_left_out_is_counted_also_from_the_cache(overlong, lengths, notes, attached, write, caplog):
    path = write([*LONG, {"messages": [{"role": "user", "content": "q"}]}, {"question": "q", "answer": ""}])
    for _ in range(2):
        caplog.clear()
        assert attached(val=path, max_length=10, overlong=overlong).val_documents().lengths.tolist() == lengths
        assert all(note in caplog.text for note in [*notes, "2 row(s) left out"])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "is empty"),
        ([{"text": " "}], "nothing to learn from"),
        (pairs(3, ""), "nothing to learn from"),
        ([{"messages": [{"role": "user", "content": "q"}]}], "nothing to learn from"),
        (pairs(1) * 5, "too few distinct rows"),
        (
            [*pairs(1), {"question": "q", "answer": None}],
            r'line 2: a prompt with no answer.*"answer" \(null\)',
        ),
        ([{"turns": ["q"]}], "line 1: a prompt with no answer"),
        ([*pairs(1), {"text": "a"}], "line 2: .*keep plain text and chat in separate sources"),
        ([{"text": "\ud83d"}], "line 1: the text holds a broken character"),
        ([{"question": "q", "answer": True}], "line 1: `answer` must be text"),
    ],
)
def test_data_that_cannot_be_trained_on_gets_one_line_and_no_cache(rows, message, attached, write, tmp_path):
    with pytest.raises(UserError, match=message) as error:
        attached(train=write(rows)).load_training_data()
    assert "\n" not in str(error.value)
    assert not [*tmp_path.glob("cache/*/*.partial"), *tmp_path.glob("cache/*/manifest.json")]


@pytest.mark.parametrize(
    "setting",
    [
        {"max_length": 1},
        {"batch_size": 0},
        {"val_size": 0},
        {"limit": 0},
        {"overlong": "x"},
        {"num_workers": -1},
        {"token_budget": 0},
        {"token_budget": float("nan")},
    ],
)
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises(UserError, match=f"data.{next(iter(setting))} must be"):
        DataModule(**setting)


@pytest.mark.parametrize(
    ("stage", "flag"), [("fit", "train"), ("validate", "val"), ("test", "test"), ("predict", "predict")]
)
def test_a_stage_without_data_names_the_flag(stage, flag, attached):
    with pytest.raises(UserError, match=f"--data.{flag}$"):
        attached().setup(stage)


def test_validating_needs_no_training_file(attached, write):
    attached(train="missing.jsonl", val=write(pairs(1))).setup("validate")


def test_predictions_are_trained_on_as_the_ids_they_hold(attached, write, codec):
    # The letters of a word, which encoding the text again would join.
    answer = codec.tokenizer.convert_tokens_to_ids(list("AnnĠ"))
    row = {"index": 0, "input": {}, "prompt_token_ids": [5, 6], "text": "Ann ", "token_ids": answer}
    documents = attached(val=write([row])).val_documents()
    assert documents.token_ids.tolist() == [5, 6, *answer]
    assert documents.supervised.tolist() == [False] * 2 + [True] * 4
    for change, message in [
        ({"text": "Ben"}, "do not spell"),
        ({"prompt_token_ids": [9999]}, "not a token id"),
    ]:
        with pytest.raises(UserError, match=f"line 1: .*{message}"):
            attached(val=write([row | change])).val_documents()


def test_the_error_lines_of_predict_are_skipped_and_counted(attached, write, caplog):
    failed = {"index": 0, "input": {"prompt": ""}, "prompt_token_ids": [], "error": "empty", "fingerprint": "f"}
    good = {"index": 1, "input": {}, "prompt_token_ids": [5], "text": "", "token_ids": [6]}
    assert attached(val=write([failed, good, failed])).val_documents().token_ids.tolist() == [5, 6]
    assert "2 line(s) skipped for holding an `error`" in caplog.text
    caplog.clear()
    as_text = [{"source": write([failed, {**good, "text": "a"}]), "text_field": "text"}]
    assert attached(train=as_text, val=write(pairs(1), "val.jsonl")).train_examples == 1
    assert "1 line(s) skipped for holding an `error`" in caplog.text
    with pytest.raises(UserError, match="every line holds an `error`"):
        attached(val=write([failed])).val_documents()


def test_the_same_content_is_tokenised_once_wherever_it_lies_and_however_many_ask(attached, write, monkeypatch):
    calls, tokenise = [], writing.tokenise
    monkeypatch.setattr(writing, "tokenise", lambda chunk, **rest: calls.append(1) or tokenise(chunk, **rest))
    modules = [attached(train=write(pairs(50), f"{rank}.jsonl")) for rank in range(3)]
    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(DataModule.fingerprint, modules))) == 1
    assert len(calls) == 1


def test_an_edit_that_keeps_the_size_and_the_time_meets_no_stale_cache(attached, write, codec):
    for answer in "ab":
        os.utime(path := write(pairs(1, answer)), (1, 1))
        [text] = texts(attached(val=path).val_documents(), codec)
        assert text.endswith(answer + EOS)


def test_another_template_meets_no_stale_cache(attached, write, codec):
    data = attached(val=write(pairs(1)))
    before = texts(data.val_documents(), codec)
    tokenizer = build_tokenizer()
    tokenizer.chat_template = "Z" + tokenizer.chat_template
    data.attach(Codec(tokenizer, stop_token_ids=[]), 4096, 0)
    assert texts(data.val_documents(), codec) == ["Z" + before[0]]


def test_a_file_that_changes_while_it_is_read_is_not_cached(attached, write, monkeypatch, tmp_path):
    tokenise = writing.tokenise
    monkeypatch.setattr(writing, "tokenise", lambda chunk, **rest: write(pairs(3)) and tokenise(chunk, **rest))
    with pytest.raises(UserError, match="changed while it was read"):
        attached(val=write(pairs(2))).val_documents()
    assert not list(tmp_path.glob("cache/*/manifest.json"))


def test_an_unusable_cache_says_what_to_do(attached, write, tmp_path):
    path = write(pairs(2))
    with pytest.raises(UserError, match=r"set --data\.cache_dir"):
        attached(val=path, cache_dir=path).val_documents()
    attached(val=path).val_documents()
    opened = attached(val=path)
    opened.setup("validate")
    [cached] = tmp_path.glob("cache/*/*.tokens")
    cached.write_bytes(cached.read_bytes()[:-8])
    for data in (opened, attached(val=path)):
        with pytest.raises(UserError, match=f"damaged; delete {cached.parent}"):
            data.val_documents()
    cached.with_name("manifest.json").write_text("{")
    with pytest.raises(UserError, match=f"damaged; delete {cached.parent}"):
        attached(val=path).val_documents()


def test_a_shard_has_the_documented_layout(attached, write, codec, tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_DLM_CACHE", str(tmp_path / "elsewhere"))
    attached(val=write([{"text": "ab"}, {"text": "cde"}]), max_length=4, cache_dir=None).val_documents()
    [path] = tmp_path.glob("elsewhere/*/000000.tokens")
    token_ids = codec.tokenizer.encode(f"ab{EOS}cde{EOS}")
    arrays = np.array(token_ids, "<i4").tobytes() + np.array([0, 3, 4, 7, 0, 2, 3], "<i8").tobytes()
    assert path.read_bytes() == arrays + zlib.crc32(arrays).to_bytes(4, "little")


def test_the_fingerprint_follows_the_tokens_and_not_the_file(attached, write, tmp_path):
    rows = pairs(20)
    (tmp_path / "array.json").write_text(json.dumps([{"prompt": row["question"], "response": "a"} for row in rows]))
    original = attached(train=write(rows)).fingerprint()
    assert attached(train=str(tmp_path / "array.json"), max_length=99, seed=3).fingerprint() == original
    assert attached(train=write(rows), val_size=1).fingerprint() != original
    assert attached(train=write(rows[::-1])).fingerprint() != original
    assert attached(train=write(pairs(20, "b"))).fingerprint() != original


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"question": f"q{i % 30}", "answer": "a"} for i in range(50)], "fb1c0cc0b7e81435"),
        ([{"text": f"{i % 30} " + "xyz" * (i % 30)} for i in range(50)], "50eee8b232fd1a1b"),
    ],
    ids=["chat", "text"],
)
def test_the_fingerprint_is_that_of_the_released_version(rows, expected, attached, write):
    # Stored runs resume by it. The rows repeat, so it also pins what is held out and which copies go.
    assert attached(train=write(rows), max_length=16).fingerprint()[:16] == expected
