import datetime
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lit_dlm.errors import UserError

ASKED = "<|user|>q<|endoftext|><|assistant|>"
USER, REPLY = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
CALLING = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}


@pytest.mark.parametrize(
    ("row", "prompt", "reference"),
    [
        ({"question": "q", "answer": "a"}, ASKED, "a"),
        ({" Question": "q", "ANSWER": 7}, ASKED, "7"),
        ({"prompt": "q", "completion": "a"}, ASKED, "a"),
        ({"prompt": "q", "answer": "a"}, ASKED, "a"),
        ({"prompt": "q", "response": "a"}, ASKED, "a"),
        ({"prompt": "q", "answer": None, "text": "t"}, ASKED, None),
        ({"turns": ["q", "later"]}, ASKED, None),
        ({"messages": [USER]}, ASKED, None),
        ({"messages": [{"role": "User ", "content": "q"}]}, ASKED, None),
        ({"messages": [USER, REPLY]}, ASKED, "a"),
        ({"messages": [USER, REPLY | {"content": None}]}, ASKED, None),
        ({"messages": [USER, CALLING]}, ASKED, '<tool_call>{"name": "f", "arguments": {}}</tool_call>'),
        (
            {"prompt": "q", "tools": '[{"a": 1}]'},
            '<|system|><tools>\n{"a": 1}\n</tools><|endoftext|>' + ASKED,
            None,
        ),
        ({"text": "q"}, "q", None),
        ({"messages": [{"Role": "user", " content": "q"}]}, ASKED, None),
        ({"messages": json.dumps([USER, REPLY])}, ASKED, "a"),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}, ASKED, "a"),
        ({"conversation": [USER], "system": "s"}, "<|system|>s<|endoftext|>" + ASKED, None),
        (
            {"conversations": [USER, {"from": "function_call", "value": '{"name": "f", "arguments": {}}'}]},
            ASKED,
            '<tool_call>{"name": "f", "arguments": {}}</tool_call>',
        ),
        ({"instruction": "q", "input": "", "output": "a"}, ASKED, "a"),
        ({"instruction": "q", "output": "a", "text": "### Instruction: q ### Response: a"}, ASKED, "a"),
        ({"prompt": "q", "answer": " "}, ASKED, None),
        ({"instruction": "q", "input": "r"}, ASKED.replace("q", "q\n\nr"), None),
        ({"instruction": "q", "output": "b", "history": [["q", "a"]]}, f"{ASKED}a<|endoftext|>{ASKED}", "b"),
        (
            {"query": "q", "choices": ["x", "y"], "gold": 1},
            ASKED.replace("q", "q\nA. x\nB. y\nAnswer with the letter only."),
            "B",
        ),
    ],
)
def test_each_shape_gives_its_prompt_and_reference(row, prompt, reference, attached, write, codec):
    [question] = attached(test=write([row])).prompts("test")
    assert codec.tokenizer.decode(question.token_ids) == prompt
    assert (question.index, question.record, question.reference) == (0, row, reference)


def test_a_question_has_its_choices(attached, write):
    rows = [{"query": "q", "choices": ["x", "y"], "gold": 1}, {"prompt": "q"}]
    assert [question.choices for question in attached(test=write(rows)).prompts("test")] == [("x", "y"), ()]


def test_a_number_keeps_its_spelling(attached, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": "q", "answer": 1.50}')
    assert attached(test=str(tmp_path / "a.jsonl")).prompts("test")[0].reference == "1.50"


def test_the_nan_of_pandas_is_a_missing_value(attached, write, codec):
    [question] = attached(test=write([{"instruction": "q", "input": math.nan, "output": math.nan}])).prompts("test")
    assert (codec.tokenizer.decode(question.token_ids), question.reference) == (ASKED, None)


def test_an_empty_cell_grades_nothing_and_such_rows_are_counted(attached, tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text("Prompt,Answer,Answer_Pattern\nq,a,\nq,,b+\nq,,\n")
    graded_by = [(q.reference, q.pattern and q.pattern.pattern) for q in attached(test=str(path)).prompts("test")]
    assert graded_by == [("a", None), (None, "b+"), (None, None)]
    assert "1 of 3 rows have no expected answer, and are not graded. The first is row 3" in caplog.text


def test_a_record_from_parquet_can_be_written_as_json(attached, tmp_path):
    pq.write_table(pa.table({"prompt": ["q"], "day": [datetime.date(2024, 1, 2)]}), tmp_path / "a.parquet")
    [question] = attached(predict=str(tmp_path / "a.parquet")).prompts("predict")
    assert json.dumps(question.record) == '{"prompt": "q", "day": "2024-01-02"}'


def test_the_loader_is_sized_ordered_limited_resumable_and_can_be_walked_twice_at_once(attached, write):
    data = attached(predict=write([{"prompt": str(i)} for i in range(9)]), limit=5)
    data.unanswered = [2, 3, 4]
    loader = data.predict_dataloader()
    assert len(loader) == 3
    assert [(a.index, b.index) for a, b in zip(loader, loader, strict=True)] == [(2, 2), (3, 3), (4, 4)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "x" * 7}, "line 2: the prompt has 10 tokens.*context of 10"),
        ({"prompt": "x" * 641}, "line 2: the prompt has 641 characters"),
        ({"messages": [USER | {"content": "x" * 641}, REPLY]}, "line 2: the prompt has 641 characters"),
        ({"messages": [USER | {"content": math.nan}]}, "line 2: `content` must be text, not NaN"),
        ({"Größe\u200b": "q"}, r'line 2: no known fields: found "Größe\\u200b"'),
        ({"messages": [USER] * 2001}, "line 2: .*more than 2,000 messages"),
        ({"prompt_token_ids": [9999], "token_ids": [], "text": ""}, "line 2: 9999 is not a token id"),
        ({"prompt_token_ids": [], "error": "x"}, "line 2: this line holds an `error` of predict"),
        ({"conversations": [{"from": "bot", "value": "a"}]}, 'line 2: unknown speaker "bot"'),
        ({"query": "q", "choices": ["a"], "gold": 1}, "line 2: `gold` must be the index"),
        ({"instruction": "q", "history": ["a"]}, "line 2: `history` must be a list of"),
        ({"prompt": " "}, "line 2: the prompt is empty"),
        ({"messages": [REPLY]}, "line 2: the prompt is empty"),
        ({"query": "q", "gold": 1}, 'line 2: no known fields: found "query", "gold"; .*question/answer'),
        ({"prompt": "q", "Prompt": "r"}, "line 2: several fields are spelt like `prompt`"),
        ({"prompt": ["q"]}, "line 2: `prompt` must be text"),
        ({"turns": []}, "line 2: `turns` must be a list"),
    ],
)
def test_a_bad_prompt_is_reported_with_its_line(row, message, attached, write):
    path = write([{"prompt": "x" * 6}, row])
    data = attached(test=path, predict=path, context_length=10)
    with pytest.raises(UserError, match=message) as refusal:
        data.prompts("test")
    assert [question.error for question in data.prompts("predict")] == [None, str(refusal.value)]


def test_validation_prompts_stop_where_the_first_answer_starts(attached, write, codec):
    [question] = attached(val=write([{"messages": [USER, REPLY, USER, REPLY]}])).prompts("val")
    assert (codec.tokenizer.decode(question.token_ids), question.reference) == (ASKED, "a")


def test_validation_prompts_of_plain_text_are_its_first_tokens(attached, write, codec):
    [question] = attached(val=write([{"text": "abcdefghijklmnopqrstuvwxyz"}])).prompts("val")
    assert codec.decode(question.token_ids) == "abcdefgh"


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("gsm8k_train.jsonl", 7473),
        ("gsm8k_test.jsonl", 660),
        ("mt_bench.jsonl", 80),
        ("humaneval.jsonl.gz", 164),
        ("arc_easy.jsonl", 500),
        ("agent_traces.jsonl", 35),
    ],
)
@pytest.mark.slow
def test_public_sets_read_as_they_are(name, count, attached, shared_data):
    path = str(shared_data / name)
    data = attached(test=path, val=path, context_length=1 << 16, max_length=1 << 16)
    assert len(data.prompts("test")) == count
    if name != "mt_bench.jsonl":  # It has no answers.
        assert len(data.val_documents().lengths) == count
