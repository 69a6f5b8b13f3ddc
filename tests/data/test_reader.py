"""Formats, mappings and standard input, and that a bad row costs only itself."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_dlm.data.module import DataModule
from lit_dlm.data.readers.options import ReadOptions
from lit_dlm.data.readers.sources import check_names, open_source
from lit_dlm.data.rows import SourceRow
from lit_dlm.errors import UserError

seeded = settings(derandomize=True, deadline=None, database=None)
PAIRS = [{"question": f"q{i}, é", "answer": f"0{i}.50"} for i in range(30)]


def read(path, content, **options):
    """Each row's record, or its error from the line on."""
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = open_source(str(path), ReadOptions(**options)).read(as_prompts=True)
    return [row.record if isinstance(row, SourceRow) else row.error.removeprefix(f"{path}, ") for row in rows]


def table(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.fixture
def pipe(monkeypatch):
    return lambda content: monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))


CELLS = st.text(' a1",;\t|\n\\é\u2028😀', max_size=6)


@seeded
@given(
    rows=st.lists(
        st.fixed_dictionaries({"question": CELLS.filter(str.strip), "answer": CELLS}), min_size=1, max_size=4
    ),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    above=st.sampled_from(["", "\n", "Export of 2024\n\n", "sep=;\n", "Questions\n"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_table_gives_back_what_was_written(rows, separator, quoting, above, line_end, encoding, tmp_path_factory):
    content = (above + table(rows, delimiter=separator, quoting=quoting)).replace("\n", line_end).encode(encoding)
    assert read(tmp_path_factory.getbasetemp() / "a.csv", content) == rows


GOOD = st.fixed_dictionaries({"prompt": st.text('a"\\[]{},\né', max_size=5)})
BROKEN = [
    '{"a": b}',
    '{"a": "\\q]"}',
    '{"a" [1, 2]}',
    "12345",
    '{"a": 1, "a": 2}',
    '"a,"',
    '{"a":' * 101 + "1" + "}" * 101,
]


@seeded
@given(items=st.lists(GOOD | st.sampled_from(BROKEN), max_size=6), array=st.booleans(), chunk=st.integers(1, 40))
def test_broken_json_costs_only_its_own_row(items, array, chunk, tmp_path_factory):
    lines = [item if isinstance(item, str) else json.dumps(item) for item in items]
    content = "[" + ",\n".join(lines) + "]" if array else "\n".join(lines)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lit_dlm.data.readers.json_rows._CHUNK", chunk)
        found = read(tmp_path_factory.getbasetemp() / "a.json", content)
    expected = [f"line {number}" if isinstance(item, str) else item for number, item in enumerate(items, 1)]
    assert [row.partition(":")[0] if isinstance(row, str) else row for row in found] == expected


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.jsonl", b'{"prompt": "a', "not valid JSON"),
        ("a.jsonl", b'{"prompt": "' + b"x" * 9000 + b'"}', "more than 4,000 characters"),
        ("a.jsonl", b"[" * 3000, "nested more than 100"),
        ("a.jsonl", b'{"prompt": "\xe9"}', "the byte 0xe9"),
        ("a.json", b'{"prompt": "' + b"x" * 200_000 + b'"}', "more than 4,000 characters"),
        ("a.json", b"[" * 1500 + b"]" * 1500, "nested more than 100"),
        ("a.csv", b"b,c", "2 cell(s)"),
        ("a.csv", b'"b', "broken quotes"),
        ("a.csv", b"x" * 9000, "more than 4,000 characters"),
        ("a.txt", b"x" * 9000, "more than 4,000 characters"),
        ("a.txt", b"\xe9", "the byte 0xe9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_predict_keeps_a_row_that_cannot_be_parsed_as_an_error(name, bad, cause, attached, tmp_path, monkeypatch):
    monkeypatch.setattr("lit_dlm.data.rows.MAX_CHARACTERS", 4000)
    around = {
        "a.jsonl": b'\n{"prompt": "a"}\n%s\n{"prompt": "z"}',
        "a.json": b'[\n{"prompt": "a"},\n%s,\n{"prompt": "z"}]',
        "a.csv": b"prompt\na\n%s\nz",
        "a.txt": b"\na\n%s\nz",
    }
    (path := tmp_path / name).write_bytes(around[name] % bad)
    first, failed, last = attached(predict=str(path)).prompts("predict")
    assert (first.record, first.error, last.record, last.index) == ({"prompt": "a"}, None, {"prompt": "z"}, 2)
    assert failed.error.startswith(f"{path}, line 3: ")
    assert cause in failed.error
    assert failed.token_ids == []
    with pytest.raises(UserError, match="line 3: "):
        attached(test=str(path)).prompts("test")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('prompt, id\n"a, b", 1\n', [{"prompt": "a, b", "id": "1"}]),
        ("prompt,id\n a, 1\n", [{"prompt": " a", "id": " 1"}]),
        (",prompt,\n0,a,\n,,\n", [{"column 1": "0", "prompt": "a"}]),
        ("prompt\na;b\n", [{"prompt": "a;b"}]),
        ("Report\n\nPrompt\na\n", [{"Prompt": "a"}]),
        ("Report, 2024\nquestion,answer\na,b\n", [{"question": "a", "answer": "b"}]),
        ("x;y\ntext;b\n", [{"x": "text", "y": "b"}]),  # a cell that looks like a header
    ],
)
def test_the_header_says_how_to_read_a_table(content, expected, tmp_path):
    assert read(tmp_path / "a.csv", content) == expected


def test_lines_above_the_header_are_reported(tmp_path, caplog):
    assert read(tmp_path / "a.tsv", "Title\n\nQ\tA\n1\t2\n", fields={"prompt": "q"}) == [{"Q": "1", "A": "2"}]
    assert "the header is in line 3; passing over 1 line(s)" in caplog.text


def test_an_encoding_is_taken_as_given_and_is_part_of_the_cache_key(attached, codec, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"\xe9")
    for encoding, text in [("cp1252", "é"), ("cp1251", "й")]:
        assert codec.decode(attached(val=str(path), encoding=encoding).val_documents().token_ids) == text


def test_a_byte_order_mark_is_no_text_when_utf8_is_named(tmp_path):
    assert read(tmp_path / "a.json", '\ufeff[{"prompt": "a"}]', encoding="UTF8") == [{"prompt": "a"}]


def test_a_pattern_takes_each_file_once_and_a_name_with_brackets_is_no_pattern(tmp_path):
    (tmp_path / "b").mkdir()
    for name in ("a[1].txt", "a1.txt", "b/c.txt"):
        (tmp_path / name).write_text(name)
    for pattern, names in [("**", "a1.txt a[1].txt b/c.txt"), ("a?.*", "a1.txt"), ("a[1].txt", "a[1].txt")]:
        assert [
            row.record["text"] for row in open_source(f"{tmp_path}/{pattern}").rows(as_prompts=False)
        ] == names.split()
    with pytest.raises(UserError, match="no match for it as a pattern"):
        open_source(f"{tmp_path}/*.csv")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_every_form_of_the_same_rows_gives_the_same_tokens_in_shards(attached, write, pipe, tmp_path, small_shards):
    (tmp_path / "a.csv").write_text(table(PAIRS, delimiter=";"), encoding="cp1252")
    (tmp_path / "a.tsv.gz").write_bytes(gzip.compress(table(PAIRS, delimiter="\t").encode()))
    pipe(table(PAIRS).encode())
    values = [tuple(row.values()) for row in PAIRS]
    turns = [[{"from": "human", "value": q}, {"from": "gpt", "value": a}] for q, a in values]
    renamed = write([{"X": q, "y": a} for q, a in values], "d.jsonl")
    forms = [
        {"train": str(tmp_path / "a.csv"), "encoding": "cp1252"},
        {"train": str(tmp_path / "*.gz")},
        {"train": "stdin:csv"},
        {"train": write([{"conversations": turn} for turn in turns], "b.jsonl")},
        {"train": write([{"instruction": q, "input": "", "output": a} for q, a in values], "c.jsonl")},
        {"train": [{"source": renamed, "fields": {"prompt": "x", "answer": "y"}}]},
    ]

    def tokens(workers=1, **form):
        (data := attached(val=write(PAIRS[:1], "val.jsonl"), **form)).load_training_data(workers)
        return [token for piece in data.train_documents() for token in piece.token_ids.tolist()]

    expected = tokens(train=write(PAIRS))
    assert [tokens(2, **form) for form in forms] == [expected] * len(forms)


def test_a_mapping_beats_the_usual_fields_and_is_part_of_the_cache_key(attached, write, codec, caplog):
    caplog.set_level("INFO")
    path = write([{"question": "q", "answer": "a", "solution": "s", "persona": "y"}])
    for fields, text in [
        (None, "qa"),
        ({"answer": "solution"}, "qs"),
        ({"system": "persona"}, "yqa"),
        ({"text": "solution"}, "s"),
    ]:
        assert codec.decode(attached(val=path, fields=fields).val_documents().token_ids) == text
    assert 'not read: "solution", "persona"' in caplog.text
    with pytest.raises(UserError, match=r'line 1: there is no field "solutoin".*found "question"'):
        attached(test=path, fields={"answer": "solutoin"}).prompts("test")


def test_a_source_of_a_mixture_has_its_own_mapping(attached, write, codec):
    path = write([{"a": "x", "b": "y", "text": "z"}])
    train = [{"source": path, "weight": 1, "fields": fields} for fields in (None, {"text": "b"}, {})]
    data = attached(train=train, val=path, fields={"text": "a"})
    assert sorted(codec.decode(next(data.train_documents()).token_ids)) == ["x", "y", "z"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"fields": {"problem": "prompt"}}, "has the keys problem; they must be of"),
        ({"fields": {"text": "a", "answer": "b"}}, "has the keys text, answer"),
        ({"fields": {"prompt": 1}}, "data.fields must be like"),
        ({"encoding": "ansi-ish"}, "data.encoding must be"),
        ({"encoding": "hex"}, "data.encoding must be"),
        ({"train": [{"source": "a", "text_field": "a", "fields": {"text": "a"}}]}, "give one of them"),
    ],
)
def test_a_bad_way_of_reading_is_refused_before_any_file_is_opened(setting, message):
    with pytest.raises(UserError, match=message):
        DataModule(**setting)


def test_standard_input_can_be_opened_again_and_meets_no_stale_cache(attached, pipe, codec):
    for text in "ab":
        pipe(gzip.compress(json.dumps({"text": text}).encode()))
        assert codec.decode(attached(val="-").val_documents().token_ids) == text
        assert [question.record for question in attached(test="-").prompts("test")] == [{"text": text}]


def test_standard_input_says_what_it_cannot_do(attached, pipe, monkeypatch):
    pipe(b"A question\n")
    with pytest.raises(UserError, match=r"standard input, line 1: not valid JSON.*stdin:txt"):
        attached(test="-").prompts("test")
    with pytest.raises(UserError, match="write - for JSON"):
        check_names("stdin:xlsx")
    with pytest.raises(UserError, match="only one of the 2 ranks"):
        check_names("-", processes=2)
    pipe(b"")
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    with pytest.raises(UserError, match="nothing is piped"):
        attached(test="-").prompts("test")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(UserError, match="only one of the 4 ranks"):
        check_names("-")
