"""The habits of real templates."""

from datetime import date

import pytest

from lit_dlm.data.chat.codec import MASK_TOKEN
from tests.data.chat.templates import (
    CALL,
    OPEN_REPLY,
    PLAIN,
    WRITTEN_CALL,
    assistant,
    encode_conversation,
    learnt,
    make_codec,
    marked,
    user,
)

DATED = "{{ strftime_now('%d %b %Y') }}" + PLAIN
# As the R1 distills: no reply shows its thought, and the prompt opens one.
OPENS_THOUGHT = (
    PLAIN.replace("m.content", "m.content.split('</think>')[-1]") + "{{ '<think>\n' * add_generation_prompt }}"
)
# As Ministral 3 Reasoning
THINKING_PARTS = (
    "{% for m in messages %}{{ '<turn>' + m.role + '\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}"
    "{% endif %}{{ '<end>\n' }}{% endfor %}" + OPEN_REPLY
)
# As Gemma 3
ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + PLAIN
)
# As Mistral-Nemo: calls and results stand outside the alternation, ids have nine characters, and a call has no text.
NEMO = (
    "{% set ns = namespace(i=0) %}{% for m in messages %}"
    "{% if m.role == 'tool' %}{% if m.tool_call_id | length != 9 %}{{ raise_exception('ids') }}{% endif %}"
    "RESULT {{ m.content }};"
    "{% elif m.tool_calls %}{% for c in m.tool_calls %}{% if c.id | length != 9 %}{{ raise_exception('ids') }}"
    "{% endif %}"
    "CALL {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}<eos>"
    "{% else %}{% if (m.role == 'user') != (ns.i % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% set ns.i = ns.i + 1 %}{{ '[' + m.content + ']' if m.role == 'user' else m.content + '<eos>' }}"
    "{% endif %}{% endfor %}"
)


def seen(template, *messages):
    codec = make_codec(template)
    return marked(codec, encode_conversation(codec, list(messages)))


def result(text):
    return {"role": "tool", "tool_call_id": "1", "content": text}


@pytest.mark.parametrize(
    "reply",
    [
        assistant("b", reasoning_content="hm"),
        assistant("<think>\nhm\n</think>\n\nb"),
        assistant("hm</think>b"),
        assistant([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "b"}]),
    ],
)
def test_a_thought_that_the_prompt_opens_is_learnt_though_the_template_never_writes_it(reply):
    assert seen(OPENS_THOUGHT, user("a"), reply) == [
        "<turn>user\na<end>\n<turn>assistant\n<think>\n«hm\n</think>\n\nb<end>»"
    ]


def test_a_reply_without_a_thought_closes_the_one_that_the_prompt_opens():
    first, second = seen(OPENS_THOUGHT, user("a"), assistant("b"), user("c"), assistant("d"))
    assert first.endswith("<think>\n«\n</think>\n\nb<end>»")
    assert second.count("<think>") == 1


def test_a_thought_reaches_a_template_that_takes_it_as_a_part():
    [text] = seen(THINKING_PARTS, user("a"), assistant("b", reasoning_content="hm"))
    assert text.endswith("«[THINK]hm[/THINK]b<end>»")


def test_results_share_a_user_turn_where_roles_must_alternate():
    calls = assistant(None, tool_calls=[CALL, CALL])
    [text] = seen(ALTERNATING, user("a"), calls, result("x"), result("y"), user("go"), assistant("b"))
    assert "user\n<tool_response>x</tool_response>\n<tool_response>y</tool_response>\ngo<end>" in text


def test_text_beside_a_call_survives_a_template_that_takes_only_one_of_them():
    [text] = seen(NEMO, user("a"), assistant("hm", tool_calls=[CALL]), result("x"), assistant("b"))
    assert text == f"[a]«hm\n{WRITTEN_CALL}<eos>»[<tool_response>x</tool_response>]«b<eos>»"


def test_ids_that_a_template_would_refuse_are_renumbered():
    [text] = seen(NEMO, user("a"), assistant(None, tool_calls=[CALL]), result("x"), assistant("b"))
    assert text == '[a]«CALL lookup {"city": "Oslo"}<eos>»RESULT x;«b<eos>»'


def test_training_data_has_one_date_and_prompts_have_todays(attached, write):
    path, codec = write([{"prompt": "q", "answer": "a"}]), make_codec(DATED)
    assert learnt(attached(codec=codec, val=path))[0].startswith("01 Jan 2025<turn>")
    data = attached(codec=codec, predict=path)
    assert codec.decode(data.prompts("predict")[0].token_ids).startswith(f"{data.prompt_date:%d %b %Y}")
    data.date_prompts(date(2030, 5, 6))
    assert codec.decode(data.prompts("predict")[0].token_ids).startswith("06 May 2030")


@pytest.mark.parametrize(("is_released_run", "end"), [(False, "<eos>"), (True, "<end>")])
def test_plain_text_does_not_end_as_a_turn_does_except_in_a_released_run(attached, write, is_released_run, end):
    codec = make_codec(PLAIN, stop_token_ids=[260, 258])
    codec.tokenizer.eos_token = "<end>"  # as Qwen3's is <|im_end|>
    data = attached(codec=codec, val=write([{"text": "a"}]))
    data.read_as_first_released(is_released_run)
    assert learnt(data) == [f"«<bos>a{end}»"]


def test_a_mask_that_is_spelt_out_is_text_in_a_prompt():
    codec, text = make_codec(PLAIN), f"a {MASK_TOKEN} b"
    expected = codec.encode_prompt(text)
    codec = make_codec(PLAIN)
    codec.tokenizer.add_special_tokens({"mask_token": MASK_TOKEN})
    assert codec.encode_prompt(text) == expected
