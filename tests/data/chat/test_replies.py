import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_dlm.data.chat import replies
from lit_dlm.data.chat.replies import HERMES, LLAMA_3, MISTRAL, MISTRAL_NAMED, THINK_TAGS, ReplyReader, message_of
from tests.data.chat.templates import CALLING, PLAIN, WITH_TOOLS, make_codec

F, G = '{"name": "f", "arguments": {"x": 1}}', '{"name": "g", "arguments": {"x": "</tool_call>"}}'
BOTH = [("f", {"x": 1}), ("g", {"x": "</tool_call>"})]


def read(form, pieces, **options):
    reader = ReplyReader(THINK_TAGS, form, ["f", "g"], **options)
    message = message_of([*(part for piece in pieces for part in reader.read(piece, False)), *reader.read("", True)])
    calls = [tuple(call["function"].values()) for call in message.get("tool_calls", ())]
    return message.get("reasoning_content"), message["content"], calls


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (HERMES, "<think>\nhm\n</think>\n\nHi ", ("hm", "Hi ", [])),
        (HERMES, "<think>\nhm", ("hm", "", [])),
        (HERMES, f"Well.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", (None, "Well.", BOTH)),
        (HERMES, f"<think><tool_call>{F}</tool_call></think>No", (f"<tool_call>{F}</tool_call>", "No", [])),
        (HERMES, f"<tool_call>{F}</tool_call><tool_call>{{", (None, "<tool_call>{", BOTH[:1])),
        (LLAMA_3, f"{F.replace('arguments', 'parameters')}; {G}", (None, "", BOTH)),
        (MISTRAL, f"Well.[TOOL_CALLS] [{F}, {G}]", (None, "Well.", BOTH)),
        (
            MISTRAL_NAMED,
            '[TOOL_CALLS]f[ARGS]{"x": 1}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{"x": "</tool_call>"}',
            (None, "", BOTH),
        ),
    ],
)
def test_each_family_is_read_whole_and_a_character_at_a_time(form, text, expected):
    assert read(form, [text]) == read(form, text) == expected


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "  Use <think> tags, or <tool_"),
        (HERMES, 'So\n<tool_call>{"name": "f", "arguments": {"x": }}</tool_call> '),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "args": {"x": 1}}</tool_call>'),
        (HERMES, "<tool_call>" + "[" * 5000),
        (None, f"<tool_call>{F}</tool_call>"),
        (LLAMA_3, '{"name": "Ann", "parameters": {}}'),
        (LLAMA_3, f"Like this: {F}"),
        (MISTRAL, "[TOOL_CALLS][]"),
        (MISTRAL_NAMED, f"[TOOL_CALLS]{F}"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_does_not_parse_is_content_to_the_letter(form, text):
    assert read(form, [text]) == read(form, text) == (None, text, [])


def test_a_thought_may_have_begun_in_the_prompt():
    assert read(HERMES, "hm\n</think>\n\nHi", in_thought=True) == ("hm", "Hi", [])


PIECES = st.sampled_from(
    [*replies.MARKERS, F, json.dumps([json.loads(F)]), " ", "\n", "a", "<", "{", "f", "<tool", "_call>"]
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([HERMES, LLAMA_3, MISTRAL, MISTRAL_NAMED]), st.lists(PIECES, max_size=8), st.booleans())
def test_a_stream_joins_to_the_whole_answer(form, pieces, in_thought):
    text = "".join(pieces)
    assert read(form, text, in_thought=in_thought) == read(form, [text], in_thought=in_thought)


def test_a_templates_form_of_calls_is_found_by_what_it_writes():
    found = {name: make_codec(template).call_format for name, template in CALLING.items()}
    assert found == {"hermes": HERMES, "llama": LLAMA_3, "mistral": MISTRAL, "ministral": MISTRAL_NAMED}
    assert (make_codec(PLAIN).call_format, make_codec(WITH_TOOLS).call_format) == (HERMES, None)
