import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lit_dlm.data.chat.codec import Codec
from lit_dlm.errors import UserError
from tests.data.chat.templates import (
    CALL,
    FIRST_CALL_ONLY,
    MOVING_SYSTEM,
    NO_END_OF_TURN,
    PLAIN,
    REWRITING,
    THINKING,
    TOOL,
    WITH_TOOLS,
    WRITTEN_CALL,
    answers,
    assistant,
    encode_conversation,
    make_codec,
    marked,
    prompts_of,
    user,
)


def test_answers_are_supervised_through_the_end_of_turn_and_no_further():
    codec = make_codec(PLAIN)
    documents = encode_conversation(codec, [user("a"), assistant("b"), user("c"), assistant("d"), user("e")])
    assert marked(codec, documents) == [
        "<turn>user\na<end>\n<turn>assistant\n«b<end>»\n<turn>user\nc<end>\n<turn>assistant\n«d<end>»"
    ]


def test_stop_tokens_are_the_given_ones_then_eos_then_the_end_of_turn():
    assert make_codec(PLAIN, stop_token_ids=[7, 258]).stop_token_ids == (7, 258, 260)
    assert make_codec(NO_END_OF_TURN).stop_token_ids == (258,)


def test_a_template_that_rewrites_earlier_turns_gives_a_document_for_each():
    codec = make_codec(REWRITING)
    messages = [user("a"), assistant("b", reasoning_content="hm"), user("c"), assistant("d")]
    assert marked(codec, encode_conversation(codec, messages)) == [
        "<turn>user\na<end>\n<turn>assistant\n«(hm)b<end>»",
        "<turn>user\na<end>\n<turn>assistant\nb<end>\n<turn>user\nc<end>\n<turn>assistant\n«()d<end>»",
    ]


def test_reasoning_is_learnt_once_and_kept_only_as_long_as_the_template_keeps_it():
    codec = make_codec(THINKING)
    result = {"role": "tool", "content": "t"}
    messages = [user("a"), assistant("b", reasoning_content="x"), result, assistant("c"), user("d"), assistant("e")]
    turn, ask = "<end>\n<turn>", "<turn>user\na<end>\n<turn>assistant\n"
    assert marked(codec, encode_conversation(codec, messages)) == [
        f"{ask}«(x)b<end>»\n<turn>tool\nt{turn}assistant\n«()c<end>»",
        f"{ask}b{turn}tool\nt{turn}assistant\nc{turn}user\nd{turn}assistant\n«()e<end>»",
    ]
    codec = make_codec(THINKING, chat_template_kwargs={"enable_thinking": False})
    assert marked(codec, encode_conversation(codec, [user("a"), assistant("b")])) == [f"{ask}()«b<end>»"]


def test_a_conversation_gives_the_same_documents_in_many_batches(monkeypatch):
    monkeypatch.setattr("lit_dlm.data.chat.codec._CHARACTERS_AT_ONCE", 1)
    test_answers_are_supervised_through_the_end_of_turn_and_no_further()


def test_a_system_message_that_the_template_moves_is_where_decoding_will_see_it():
    codec = make_codec(MOVING_SYSTEM)
    messages = [{"role": "system", "content": "s"}, user("a"), assistant("b"), user("c"), assistant("d")]
    assert marked(codec, encode_conversation(codec, messages)) == ["[s|a]«b<eos>»", "[a]b<eos>[s|c]«d<eos>»"]


def test_eos_ends_an_answer_that_the_template_does_not_end():
    codec = make_codec(NO_END_OF_TURN)
    documents = encode_conversation(codec, [user("a"), assistant("b")])
    assert marked(codec, documents) == ["user: a\n\nassistant: «b<eos>»"]


def test_a_generation_prompt_that_replies_do_not_continue_is_refused():
    codec = make_codec(PLAIN + "{% if add_generation_prompt %}Well, {% endif %}")
    with pytest.raises(UserError, match="chat_template_kwargs"):
        encode_conversation(codec, [user("a"), assistant("b")])


def test_a_template_may_respace_an_answer_but_not_cut_it():
    messages = [user("a"), assistant("<think>hm</think>b")]
    spacing = make_codec(PLAIN.replace("m.content", "m.content.replace('</think>', ' </think> ')"))
    assert marked(spacing, encode_conversation(spacing, messages))[0].endswith("«<think>hm </think> b<end>»")
    cutting = make_codec(PLAIN.replace("m.content", "m.content.split('---')[-1]"))
    with pytest.raises(UserError, match='leaves "hm---b" out of an assistant turn'):
        encode_conversation(cutting, [user("a"), assistant("hm---b")])


def test_a_speakers_name_that_the_template_drops_gets_one_notice(caplog):
    messages = [user("a") | {"name": "Ann"}, assistant("b", name="Ben")]
    encode_conversation(make_codec(PLAIN.replace("m.content", "(m.name or '') + m.content")), messages)
    assert not caplog.records
    encode_conversation(make_codec(PLAIN), messages)
    assert caplog.text.count("does not render a speaker's `name`") == 1


def test_no_token_spans_the_join_of_prompt_and_answer():
    codec = make_codec(PLAIN)
    [(prompt, answer)] = answers(encode_conversation(codec, [user("a"), assistant("\nb")]))
    assert codec.tokenizer.convert_ids_to_tokens(prompt[-1:] + answer) == ["Ċ", "Ċ", "b", "<end>"]


def test_calls_and_tools_that_a_template_drops_are_written_into_the_content_with_one_notice_each(caplog):
    codec = make_codec(PLAIN, tools=[TOOL])
    result = {"role": "tool", "content": 12}
    messages = [
        user("a"),
        assistant(None, tool_calls=[CALL]),
        result,
        assistant("b", tool_calls=[CALL, CALL]),
    ]
    assert marked(codec, encode_conversation(codec, messages)) == [
        f"<turn>system\n<tools>\n{json.dumps(TOOL)}\n</tools><end>\n<turn>user\na<end>\n"
        f"<turn>assistant\n«{WRITTEN_CALL}<end>»\n<turn>tool\n12<end>\n"
        f"<turn>assistant\n«b\n{WRITTEN_CALL}\n{WRITTEN_CALL}<end>»"
    ]
    assert len(caplog.records) == 2


def test_a_template_that_knows_tools_writes_them_its_own_way(caplog):
    codec = make_codec(WITH_TOOLS)
    documents = encode_conversation(codec, [user("a"), assistant(None, tool_calls=[CALL])], [TOOL])
    assert marked(codec, documents) == [
        f'TOOLS [{json.dumps(TOOL)}]<turn>user\na<end>\n<turn>assistant\n«CALL lookup {{"city": "Oslo"}}<end>»'
    ]
    assert not caplog.records


def test_parallel_calls_survive_a_template_that_writes_only_the_first():
    codec = make_codec(FIRST_CALL_ONLY)
    [text] = marked(codec, encode_conversation(codec, [user("a"), assistant(None, tool_calls=[CALL, CALL])]))
    assert text.count("Oslo") == 2


def test_tool_results_and_reasoning_survive_a_template_without_them():
    codec = make_codec(MOVING_SYSTEM)
    messages = [user("a"), assistant("b", reasoning_content="hm"), {"role": "tool", "content": "c"}]
    text = codec.tokenizer.decode(codec.encode_prompt(messages))
    assert text == "[a]<think>hm</think>\nb<eos>[<tool_response>c</tool_response>]"


def test_text_parts_are_joined_and_the_callers_messages_are_left_alone():
    codec = make_codec(PLAIN)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [user(parts)]
    assert codec.encode_prompt(messages) == codec.encode_prompt("ab")
    assert messages[0]["content"] is parts


CODECS = list(map(make_codec, (PLAIN, WITH_TOOLS, FIRST_CALL_ONLY, REWRITING, THINKING, MOVING_SYSTEM, NO_END_OF_TURN)))
TEXTS = st.text("ab \né😀", max_size=5)
MESSAGES = st.one_of(
    st.builds(user, TEXTS),
    st.builds(assistant, TEXTS),
    st.builds(assistant, st.none() | TEXTS, tool_calls=st.sampled_from([[CALL], [CALL, CALL]])),
    st.fixed_dictionaries({"role": st.just("tool"), "content": TEXTS}),
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(CODECS), st.lists(MESSAGES, max_size=7), st.sampled_from([None, [TOOL]]))
def test_every_answer_follows_its_own_prompt_and_ends_in_its_only_stop_token(codec, later, tools):
    messages = [user("q"), *later]
    found = answers(encode_conversation(codec, messages, tools))
    assert [prompt for prompt, _ in found] == prompts_of(codec, messages, tools)
    for (_, answer), reply in zip(found, [m for m in messages if m["role"] == "assistant"], strict=True):
        assert [token in codec.stop_token_ids for token in answer] == [False] * (len(answer) - 1) + [True]
        assert (reply["content"] or "") in codec.decode(answer)
        assert codec.decode(answer).count("Oslo") == len(reply.get("tool_calls", []))


def test_without_a_template_an_exchange_is_prompt_answer_and_eos():
    codec = make_codec(None)
    [documents] = codec.encode_turns([codec.render_exchange("a\n", "\nb")])
    assert marked(codec, documents) == ["<bos>a\n«\nb<eos>»"]
    assert answers(documents)[0][0] == codec.encode_prompt("a\n")


def test_a_string_is_a_user_message_and_ids_are_taken_as_they_are():
    codec = make_codec(PLAIN)
    assert codec.tokenizer.decode(codec.encode_prompt("a")) == "<turn>user\na<end>\n<turn>assistant\n"
    assert codec.encode_prompt((260, 3, 260)) == [260, 3, 260]


def test_template_kwargs_reach_prompts_and_training():
    codec = make_codec("{{ mood }}" + PLAIN, chat_template_kwargs={"mood": "calm"})
    assert codec.decode(codec.encode_prompt("a")).startswith("calm")
    assert marked(codec, encode_conversation(codec, [user("a"), assistant("b")]))[0].startswith("calm")


def test_decoding_skips_special_tokens_and_keeps_spaces():
    codec = make_codec(PLAIN)
    assert codec.decode(codec.encode_text("so , it 's .<end>", special_tokens=True)) == "so , it 's ."


@pytest.mark.parametrize(
    ("template", "prompt", "cause"),
    [
        (PLAIN, "", "empty"),
        (None, " \n", "empty"),
        (PLAIN, [], "empty"),
        (None, [user("a")], "need a chat template"),
        (PLAIN, [1, 9999], "9999 is not a token id"),
        (PLAIN, ["a"], "'a' is not a token id"),
        (PLAIN, user("a"), "not dict"),
        (PLAIN, "a\ud83d", "broken character"),
        (PLAIN, [{"role": "gpt", "content": "a"}], 'unknown role "gpt"'),
        (PLAIN, [{"from": "human", "value": "a"}], "needs `role` and `content`"),
        (PLAIN, [user([{"type": "image_url", "image_url": "x"}])], "only parts like"),
        (PLAIN, [user("a"), assistant(None, tool_calls=[{"id": "1"}])], "needs a function's `name`"),
        (MOVING_SYSTEM, [{"role": "developer", "content": "s"}, user("a")], "no place for a developer"),
        (MOVING_SYSTEM, [user("a"), {"role": "system", "content": "s"}, user("b")], "after the first message"),
    ],
)
def test_a_bad_prompt_gets_one_line_with_the_cause(template, prompt, cause):
    with pytest.raises(UserError, match=cause) as error:
        make_codec(template).encode_prompt(prompt)
    assert "\n" not in str(error.value)


def test_the_fingerprint_changes_with_whatever_changes_an_encoding():
    grown = make_codec(PLAIN)
    grown.tokenizer.add_tokens(["ab"])
    options = [{}, {"tools": [TOOL]}, {"chat_template_kwargs": {"x": 1}}, {"stop_token_ids": [3]}]
    codecs = [grown, make_codec(REWRITING), *(make_codec(PLAIN, **option) for option in options)]
    assert len({codec.fingerprint for codec in codecs}) == len(codecs)
    assert make_codec(PLAIN).fingerprint == make_codec(PLAIN).fingerprint


@pytest.fixture(scope="module")
def smollm():
    return Codec(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), stop_token_ids=[2])


@pytest.mark.slow
def test_smollm_documents_are_the_tokens_of_transformers_without_the_last_newline(smollm):
    messages = [user("What is 2 + 2?"), assistant("4."), user("Twice that?"), assistant("8.")]
    [document] = encode_conversation(smollm, messages)
    assert document.token_ids == smollm.tokenizer.apply_chat_template(messages)["input_ids"][:-1]
    assert [smollm.tokenizer.decode(run) for _, run in answers([document])] == [
        "4.<|im_end|>",
        "8.<|im_end|>",
    ]


@pytest.mark.slow
def test_smollm_learns_every_turn_and_call_of_recorded_agent_traces(smollm, shared_data):
    for line in (shared_data / "agent_traces.jsonl").read_text().splitlines():
        messages = json.loads(line)["messages"]
        found = answers(encode_conversation(smollm, messages))
        assert [prompt for prompt, _ in found] == prompts_of(smollm, messages)
        for (_, answer), reply in zip(found, [m for m in messages if m["role"] == "assistant"], strict=True):
            calls = [call["function"]["name"] for call in reply.get("tool_calls", [])]
            assert all(text in smollm.decode(answer) for text in [reply["content"] or "", *calls])
            assert answer[-1] == 2
