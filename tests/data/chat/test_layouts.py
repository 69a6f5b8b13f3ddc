"""One exchange with a tool, in the layouts of other programs. Each must be learnt as the same text."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lit_dlm.errors import UserError
from tests.data.chat.templates import WITH_TOOLS, assistant, learnt, make_codec, user

CODEC = make_codec(WITH_TOOLS)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "lookup", "description": "d", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
OSLO = {"city": "Oslo"}
CALLED = json.dumps({"name": "lookup", "arguments": OSLO})
ASKING = f"TOOLS {json.dumps(TOOLS)}<turn>user\nq<end>\n<turn>assistant\n"
EXPECTED = ASKING + '«CALL lookup {"city": "Oslo"}<end>»\n<turn>tool\nrain<end>\n<turn>assistant\n«wet<end>»'


def calling(**call):
    return [user("q"), assistant(None, tool_calls=[call]), {"role": "tool", "content": "rain"}, assistant("wet")]


def said(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


OPENAI = calling(id="1", type="function", function={"name": "lookup", "arguments": json.dumps(OSLO)})
LAYOUTS = {
    "openai": {"messages": OPENAI, "tools": TOOLS},
    "older openai": {
        "messages": [
            user("q"),
            assistant(None, function_call={"name": "lookup", "arguments": json.dumps(OSLO)}),
            {"role": "function", "name": "lookup", "content": "rain"},
            assistant("wet"),
        ],
        "functions": [FUNCTION],
    },
    "llama 3": {"messages": calling(name="lookup", parameters=OSLO), "tools": TOOLS},
    "langchain": {
        "messages": [
            {"type": "human", "content": "q"},
            {"type": "ai", "content": "", "tool_calls": [{"name": "lookup", "args": OSLO, "type": "tool_call"}]},
            {"type": "tool", "content": "rain"},
            {"type": "ai", "content": "wet"},
        ],
        "tools": TOOLS,
    },
    "trl": {"prompt": OPENAI[:1], "completion": OPENAI[1:], "tools": TOOLS},
    "anthropic": {
        "messages": [
            user([{"type": "text", "text": "q"}]),
            assistant([{"type": "tool_use", "id": "t", "name": "lookup", "input": OSLO}]),
            user([{"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": "rain"}]}]),
            assistant([{"type": "text", "text": "wet"}]),
        ],
        "tools": [{"name": "lookup", "description": "d", "input_schema": SCHEMA}],
    },
    "hermes": {
        "conversations": said(
            ("human", "q"),
            ("gpt", f"<tool_call>\n{CALLED}\n</tool_call>\n"),
            ("tool", "<tool_response>\nrain\n</tool_response>\n"),
            ("gpt", "wet"),
        ),
        "tools": json.dumps(TOOLS),
    },
    "llama-factory": {
        "conversations": said(("human", "q"), ("function_call", CALLED), ("observation", "rain"), ("gpt", "wet")),
        "tools": json.dumps(TOOLS),
    },
    "llama-factory parts": {
        "messages": [
            user([{"type": "text", "value": "q"}]) | {"loss_weight": 0.0},
            assistant([{"type": "tool_call", "value": CALLED}], loss_weight=1.0),
            {"role": "tool", "content": [{"type": "text", "value": "rain"}], "loss_weight": 0.0},
            assistant([{"type": "text", "value": "wet"}], loss_weight=1.0),
        ],
        "tools": json.dumps(TOOLS),
    },
    "swe-agent": {
        "trajectory": [{"action": "lookup Oslo", "observation": "rain"}],
        "history": [*OPENAI[:2], OPENAI[2] | {"tool_call_ids": ["1"], "agent": "main"}, OPENAI[3]],
        "tools": TOOLS,
    },
}


def write_as(kind, rows, folder):
    path = folder / f"rows.{kind}"
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif kind == "csv":
        with path.open("w", newline="") as file:
            (writer := csv.DictWriter(file, list(rows[0]))).writeheader()
            writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_learnt_once_and_whole(attached, tmp_path, layout, kind):
    assert learnt(attached(codec=CODEC, val=write_as(kind, [LAYOUTS[layout]], tmp_path))) == [EXPECTED]


def test_a_trajectory_file_is_one_row_and_its_demonstration_is_not_learnt(attached, tmp_path):
    history = [user("a"), assistant("shown", is_demo=True), user("b"), assistant("own")]
    (path := tmp_path / "task.traj").write_text(json.dumps({"history": history, "info": {}}, indent=2))
    [text] = learnt(attached(codec=CODEC, val=str(path)))
    assert text.endswith("assistant\nshown<end>\n<turn>user\nb<end>\n<turn>assistant\n«own<end>»")


def test_bfcl_is_a_prompt_with_tools_in_json_types(attached, write):
    function = FUNCTION | {"parameters": SCHEMA | {"type": "dict"}}
    row = {"id": "simple_0", "question": [[user("q")]], "function": [function]}
    [question] = attached(codec=CODEC, predict=write([row])).prompts("predict")
    assert CODEC.tokenizer.decode(question.token_ids) == ASKING


def test_tools_that_a_system_message_lists_are_not_listed_again(attached, write):
    turns = said(("system", f"<tools>{json.dumps(TOOLS)}</tools>"), ("human", "q"), ("gpt", "a"))
    [text] = learnt(attached(codec=CODEC, val=write([{"conversations": turns, "tools": json.dumps(TOOLS)}])))
    assert text.count("lookup") == 1


def test_only_the_completion_is_learnt_of_trls_pair(attached, write):
    row = {"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]}
    [text] = learnt(attached(codec=CODEC, val=write([row])))
    assert text.count("«") == 1
    assert text.endswith("«d<end>»")


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_the_nulls_with_which_arrow_pads_are_no_arguments(attached, tmp_path, kind):
    rows = [{"messages": calling(function={"name": "f", "arguments": one})} for one in (OSLO, {"day": 3})]
    padded = pa.Table.from_pylist(rows).to_pylist()
    assert padded != rows
    first, second = learnt(attached(codec=CODEC, val=write_as(kind, padded, tmp_path)))
    assert '«CALL f {"city": "Oslo"}<end>»' in first
    assert '«CALL f {"day": 3}<end>»' in second


def test_a_null_that_json_gives_as_an_argument_stays(attached, write):
    [text] = learnt(attached(codec=CODEC, val=write([{"messages": calling(name="f", arguments={"city": None})}])))
    assert '«CALL f {"city": null}<end>»' in text


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": calling(name="f", kwargs=OSLO)}, '"kwargs" and no `arguments`'),
        ({"messages": calling(name="f", args=OSLO, arguments={"day": 3})}, "two sets of arguments"),
        ({"prompt": str([user("q")]), "completion": "a"}, "as Python prints them"),
        ({"prompt": '[{"role": "user", "content": "q"', "completion": "a"}, "no valid JSON"),
        ({"prompt": [user("q"), assistant("It is")], "completion": [assistant(" so")]}, "ends within an answer"),
    ],
)
def test_what_would_lose_a_part_is_refused(attached, write, row, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        attached(codec=CODEC, val=write([row])).val_documents()
