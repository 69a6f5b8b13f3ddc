import pytest

from lit_dlm.data.module import DataModule
from lit_dlm.errors import UserError
from tests.data.chat.templates import (
    CALL,
    MOVING_SYSTEM,
    PLAIN,
    THINKING,
    WITH_TOOLS,
    assistant,
    learnt,
    make_codec,
    prompts_of,
    user,
)

TALK = [{"role": "system", "content": "Be brief"}]
for n in "123":
    TALK += [user(f"q{n}"), assistant("a", reasoning_content="hm"), {"role": "tool", "content": n}, assistant("b")]
CODEC = make_codec(PLAIN)


def line(codec, messages=TALK):
    """With the answers x0, x1 and so on, and each turn's tokens and flags."""
    turns, expected = [], []
    for number, prompt in enumerate(prompts_of(codec, messages)):
        ids = codec.encode_text(f"x{number}", special_tokens=False)
        turns.append({"text": f"x{number}", "token_ids": ids, "stats": {"prompt_tokens": len(prompt)}})
        expected.append((prompt + ids, [False] * len(prompt) + [True] * len(ids)))
    return {"input": {"messages": messages}, "turns": turns, "turns_left_out": 0}, expected


@pytest.fixture
def read(tmp_path):
    def read(rows, codec=CODEC, *, branches=True, context=4096, **settings):
        data = DataModule(val=rows, batch_size=1, cache_dir=str(tmp_path), **settings)
        data.attach(codec, context, 0, branches=branches)
        return data

    return read


def examples(data):
    return [batch.local for batch in data.val_dataloader()]


def seen(documents):
    """What the last token of each document sees under the layout, and whether each of those is its own answer."""
    layout, found = documents.causal_layout(), []
    for start, length in zip(documents.starts.tolist(), documents.lengths.tolist(), strict=True):
        a, b, c, d = layout.ranges[start + length - 1].tolist()
        keys = [*range(a, b), *range(c, d)]
        assert layout.positions[keys].tolist() == list(range(len(keys)))
        found.append((documents.token_ids[keys].tolist(), [k >= start and bool(documents.supervised[k]) for k in keys]))
    return found


@pytest.mark.parametrize("template", [PLAIN, THINKING, MOVING_SYSTEM], ids=["plain", "thinking", "moving system"])
def test_each_answer_follows_its_own_prompt_also_where_the_template_rewrites_earlier_turns(template, read):
    codec = make_codec(template)
    row, expected = line(codec)
    [whole] = examples(read([row], codec))
    assert seen(whole) == expected[::-1]
    assert seen(whole.apart()) == expected[::-1]
    assert [seen(one) for one in examples(read([row], codec, branches=False))] == [[turn] for turn in expected[::-1]]
    if template == PLAIN:  # The history once, and for each other turn the prompt's last token and the answer.
        assert len(whole.token_ids) == len(expected[-1][0]) + 5 * 3


def test_max_length_bounds_an_example_and_the_context_only_a_turn(read):
    row, expected = line(CODEC)
    longest = len(expected[-1][0])
    assert len(examples(read([row], context=longest))) == 1
    parts = examples(read([row], max_length=longest + 6))
    assert [len(part.lengths) for part in parts] == [3, 3]
    assert [turn for part in parts for turn in seen(part)] == expected[::-1]
    with pytest.raises(UserError, match=f"row 1: the first of 1 example.*the longest has {longest} tokens"):
        examples(read([row], max_length=longest - 1))
    [kept] = examples(read([row], max_length=longest - 1, overlong="skip"))
    assert seen(kept) == expected[-2::-1]
    cut = examples(read([row], max_length=longest - 1, overlong="truncate"))[0]
    assert seen(cut) == [tuple(part[:-1] for part in expected[-1])]


def test_a_servers_message_is_written_by_the_template_and_what_is_missing_is_counted(read, caplog):
    messages = [message for n in "123456" for message in (user(n), assistant("r"))]
    turns = [
        {"message": assistant("a", tool_calls=[CALL]), "finish_reason": "tool_calls", "prompt_tokens": 20},
        {"error": "no"},
        {"message": assistant("")},
        {"message": assistant("cut"), "finish_reason": "length", "prompt_tokens": 3},
    ]
    data = read([{"input": {"messages": messages}, "turns": turns, "turns_left_out": 2}], make_codec(WITH_TOOLS))
    last, first = learnt(data)
    assert first == '<turn>user\n1<end>\n<turn>assistant\n«aCALL lookup {"city": "Oslo"}<end>»'
    assert last.endswith("<turn>assistant\nr<end>\n<turn>user\n4<end>\n<turn>assistant\n«cut»")
    for said in (
        "1 turn(s) left out for holding",
        "2 turn(s) were never",
        "1 turn(s) left out for an",
        "1 turn(s) had",
    ):
        assert said in caplog.text


def test_an_answer_that_was_cut_off_while_it_reasoned_gets_no_closing_marker(read):
    turns = [{"message": assistant("", reasoning_content="let me th"), "finish_reason": "length"}]
    [text] = learnt(read([{"input": {"turns": ["1"]}, "turns": turns, "turns_left_out": 0}], make_codec(THINKING)))
    assert text.endswith("let me th»")


def test_without_a_recorded_answer_later_turns_follow_the_models_own(read):
    turns = [{"message": assistant(text)} for text in "ab"]
    last, _ = learnt(read([{"input": {"turns": ["1", "2"]}, "turns": turns, "turns_left_out": 0}]))
    assert last.endswith("assistant\na<end>\n<turn>user\n2<end>\n<turn>assistant\n«b<end>»")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"stats": {"prompt_tokens": 5}}, "turn 2: the prompt had 5 tokens when it was answered"),
        ({"text": "other"}, "turn 2: `token_ids` do not spell"),
        ({"token_ids": [-4]}, "turn 2: -4 is not a token id"),
        ({"token_ids": None}, "turn 2: an answer needs"),
    ],
)
def test_answers_to_other_prompts_or_of_another_tokenizer_are_refused(change, cause, read):
    row, _ = line(CODEC)
    row["turns"][1] |= change
    with pytest.raises(UserError, match=cause):
        examples(read([row]))


@pytest.mark.parametrize("branches", [True, False])
def test_a_conversation_is_held_out_whole(branches, tmp_path):
    rows = [line(CODEC, [user(name), *TALK[2:]])[0] for name in "ABC"]
    data = DataModule(train=rows, cache_dir=str(tmp_path))
    data.attach(CODEC, 4096, 0, branches=branches)
    assert len({text[:12] for text in learnt(data)}) == 1
    assert (len(learnt(data)), data.train_examples) == (6, 2 if branches else 12)
