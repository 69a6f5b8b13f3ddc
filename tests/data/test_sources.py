import gzip
import json
import os
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_dlm.data.readers import json_rows
from lit_dlm.data.readers.sources import check_names, open_source
from lit_dlm.errors import UserError

ROWS = [{"question": "Größe?\u2028😀", "answer": "2024-01-02"}, {"question": "a\nb", "answer": "2"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, ensure_ascii=False, indent=1)


def records(name, as_prompts=False):
    return [row.record for row in open_source(str(name)).rows(as_prompts=as_prompts)]


@pytest.mark.parametrize("text", [LINES, ARRAY], ids=["lines", "array"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", ["a.json", "A.JSONL.gz"])
def test_encodings_line_ends_blank_lines_and_gzip_change_no_row(text, encoding, name, tmp_path):
    content = ("\n" + text).replace("\n", "\r\n \r\n").encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert records(tmp_path / name) == ROWS


LEAVES = st.none() | st.integers() | st.text('a"\\[]{},\né', max_size=20)
VALUES = LEAVES | st.lists(LEAVES | st.lists(LEAVES, max_size=2), max_size=3)


@settings(derandomize=True, deadline=None, database=None)
@given(rows=st.lists(st.dictionaries(st.sampled_from(["", "a", "bb"]), VALUES), max_size=5), chunk=st.integers(1, 9))
def test_an_array_reads_as_json_loads_reads_it_wherever_its_chunks_end(rows, chunk, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "array.json"
    path.write_text(json.dumps(rows, indent=chunk % 2 or None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", chunk)
        assert records(path) == rows


def test_parquet_reads_plain_and_compressed(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    (tmp_path / "b.parquet.gz").write_bytes(gzip.compress((tmp_path / "a.parquet").read_bytes()))
    assert records(tmp_path) == ROWS + ROWS


def test_a_text_file_is_one_document_or_a_prompt_on_each_line(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one\r\n\r\ntwo\r\n")
    assert records(tmp_path / "a.txt") == [{"text": "one\n\ntwo\n"}]
    assert records(tmp_path / "a.txt", as_prompts=True) == [{"prompt": "one"}, {"prompt": "two"}]


def test_a_folder_is_read_in_order_and_says_what_it_passes_over(tmp_path, caplog):
    (tmp_path / "b").mkdir()
    for name in ("c.txt", "b/x.txt", "a.txt", ".hidden.txt", "README.md"):
        (tmp_path / name).write_text(name)
    assert [record["text"] for record in records(tmp_path)] == ["a.txt", "b/x.txt", "c.txt"]
    assert "README.md" in caplog.text


def test_a_link_to_a_folder_is_reported_and_one_to_a_file_is_read(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("a")
    (tmp_path / "b.txt").symlink_to("a.txt")
    (tmp_path / "more").symlink_to(tmp_path)
    assert records(tmp_path) == [{"text": "a"}] * 2
    assert "link(s) to folders, such as more" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n"b"\n', "line 2: a row must be an object"),
        (
            "a.jsonl",
            b'{"text": "a"}\n{"text": "caf\xe9"}\n',
            'line 2: the byte 0xe9 in \'{"text": "caf?"}\' cannot be decoded',
        ),
        ("a.jsonl", b'{"a": 1, "text": "a", "text": "b"}', 'line 1: an object has the key "text" twice'),
        ("a.jsonl", b'{"a":' * 100_000, "line 1: the row is nested more than 100 levels"),
        ("a.json", b'[\n{"text": "a"},\n{"text":\n b}]', "line 4: not valid JSON"),
        ("a.json", b'[{"text": "a"}\n{"text": "b"}]', "line 2: not valid JSON"),
        ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "line 2: not valid JSON (text follows the array)"),
        ("a.json", b'[{"text": "a"},', "line 1: not valid JSON"),
        ("a.txt", b"a\nb\ncaf\xe9", "line 3: the byte 0xe9"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "a.jsonl.gz cannot be read"),
        ("a.parquet", b"text", "not a valid Parquet file"),
        ("a.csv", b"text,id\na,1\nb,c,2\n", "a.csv, line 3: 3 cell(s)"),
        ("a.csv", b'text\n"a\nb"\n"c" d\n', "a.csv, line 4: broken quotes"),
        ("a.csv", b"\ntext,text\n", 'line 2: the header has "text" twice'),
        ("a.tsv", b"text\ncaf\xe9\n", "--data.encoding cp1252"),
        ("a.xlsx", b"", "unknown file type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_gets_one_line_with_the_place_and_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=re.escape(message)) as error:
        records(tmp_path / name)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("data/missing.jsonl", "no such file or folder$"),
        ("openai/gsm8k", "no such file or folder; .* hub:openai/gsm8k"),
        ("hub:openai/gsm8k", r"write hub:repo\[:config\]:split"),
        ("builtin:word_problems", "use one of builtin:word_problems:train"),
        ("", "is empty"),
    ],
)
def test_a_wrong_name_is_refused_without_asking_the_hub(name, message, monkeypatch):
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: pytest.fail("the Hub was asked"))
    with pytest.raises(UserError, match=message):
        open_source(name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hub:openai/gsm8k:main:train", ("openai/gsm8k", "main", "train")),
        ("hub:me/set:test", ("me/set", None, "test")),
        ("hub:me/set:train[:10%]", ("me/set", None, "train[:10%]")),
    ],
)
def test_a_hub_name_is_a_repository_a_config_and_a_split(name, expected, monkeypatch):
    from datasets import Dataset

    def load_dataset(repo, config, split):
        assert (repo, config, split) == expected
        return Dataset.from_list(ROWS)

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    assert records(name) == ROWS


@pytest.mark.parametrize(
    ("split", "expected"),
    [("train", range(10)), ("train[:3]", range(3)), ("train[3:7]", range(3, 7)), ("train[80%:]", range(8, 10))],
)
def test_the_parts_of_a_hub_set_are_its_rows_in_order(split, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "downloads")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    for index, numbers in enumerate([range(5), range(5, 10)]):
        pq.write_table(pa.table({"text": [str(n) for n in numbers]}), tmp_path / "set" / f"train-{index}.parquet")
    parts = open_source(f"hub:{tmp_path / 'set'}:{split}").parts()
    assert [row.record["text"] for part in parts for row in part()] == [str(n) for n in expected]
    assert len(parts) == (2 if split == "train" else 1)


def test_a_large_source_is_known_by_its_files_without_reading_them(tmp_path, monkeypatch):
    monkeypatch.setattr("lit_dlm.data.readers.sources.HASHED_UP_TO", 2)
    monkeypatch.setattr("hashlib.file_digest", lambda *_: pytest.fail("the file was read"))
    path = tmp_path / "a.txt"
    path.write_text("abc")
    first, before = open_source(str(tmp_path)).digest(), path.stat()
    assert open_source(str(tmp_path)).digest() == first
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The file system's clock moves in ticks.
        path.write_text("abd")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert open_source(str(tmp_path)).digest() != first


def test_checking_names_asks_no_hub_and_finds_a_misspelt_one_in_a_mixture(monkeypatch):
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: pytest.fail("the Hub was asked"))
    check_names("hub:me/set:train")
    with pytest.raises(UserError, match=r"missing\.jsonl: no such file"):
        check_names([{"source": "hub:me/set:train", "weight": 1}, {"source": "missing.jsonl", "weight": 1}])


def test_a_failure_of_the_hub_is_one_line(monkeypatch):
    def load_dataset(*_, **__):
        raise ConnectionError("no\nnetwork")

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    with pytest.raises(UserError, match=r"hub:me/set:train cannot be loaded \(no network\)"):
        records("hub:me/set:train")
