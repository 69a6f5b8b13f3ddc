"""What the openai package gets."""

import json
from typing import Literal

import pydantic
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.methods.every_method import DECODERS
from tests.serving.servers import QUESTION, serving
from tests.tiny import stock


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Bø"]


TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": Weather.model_json_schema() | {"additionalProperties": False}},
    }
]


@pytest.fixture(scope="module")
def server(models):
    with serving(models("dlite")) as running:
        yield running


@pytest.mark.parametrize("name", DECODERS)
def test_every_decoder_answers_as_in_python_whole_and_streamed(models, name):
    [expected] = models(name).generate([QUESTION], max_new_tokens=8, seed=3)
    with serving(models(name)) as server:
        whole, chunks = (
            server.chat(seed=3),
            list(server.chat(seed=3, stream=True, stream_options={"include_usage": True})),
        )
    ChatCompletion.model_validate(whole.to_dict())
    *pieces, last = (ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in chunks)
    assert whole.choices[0].message.content == expected.text
    assert "".join(piece.choices[0].delta.content or "" for piece in pieces) == expected.text
    assert [piece.choices[0].finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [expected.finish_reason]
    assert whole.usage.completion_tokens == last.usage.completion_tokens == len(expected.token_ids)
    assert whole.usage.prompt_tokens == len(models(name).codec.encode_prompt(QUESTION))


def test_a_methods_own_setting_holds_for_one_request(models):
    model = models("block_dlm")
    expected = [model.generate([QUESTION], max_new_tokens=8, threshold=one)[0].text for one in (0, 1)]
    with serving(model) as server:
        assert [server.chat(extra_body={"threshold": one}).choices[0].message.content for one in (0, 1)] == expected
    assert expected[0] != expected[1]


def test_completions_take_several_raw_prompts_with_n_answers_each(server):
    prompts, settings = ["Ann has", "Bob buys 2"], {"seed": 0, "temperature": 2}
    found = server.client.completions.create(model="m", prompt=prompts, n=2, **settings)
    ids = [server.model.tokenizer.encode(prompt) for prompt in prompts for _ in range(2)]
    expected = [answer.text for answer in server.model.generate(ids, max_new_tokens=16, **settings)]
    assert [choice.text for choice in found.choices] == expected
    assert len(set(expected)) == 4
    assert found.usage.prompt_tokens == len(ids[0]) + len(ids[2])


def test_a_stop_string_is_in_no_chunk(server):
    options = {"temperature": 0, "max_tokens": 40, "logit_bias": dict.fromkeys(map(str, range(65, 85)), 30)}
    text = server.chat(**options).choices[0].message.content
    chunks = list(server.chat(**options, stop=(stop := text[7:10]), stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_logprobs_have_both_shapes_and_their_bytes_spell_the_text(server):
    ids, settings = server.model.codec.encode_prompt(QUESTION), {"temperature": 0, "max_tokens": 8}
    best = stock(server.model)(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(2).values.tolist()
    [choice] = server.chat(logprobs=True, top_logprobs=2, **settings).choices
    entries = choice.logprobs.content
    assert [top.logprob for top in entries[0].top_logprobs] == pytest.approx(best, abs=1e-3)
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == choice.message.content
    chunks = server.chat(logprobs=True, top_logprobs=2, stream=True, **settings)
    assert [entry for chunk in list(chunks)[1:-1] for entry in chunk.choices[0].logprobs.content] == entries
    older = Completion.model_validate(
        server.client.completions.create(model="m", prompt=ids, logprobs=2, **settings).to_dict()
    )
    assert older.choices[0].logprobs.token_logprobs == [entry.logprob for entry in entries]


def test_the_client_parses_a_structured_answer(server):
    found = server.client.chat.completions.parse(model="m", messages=QUESTION, response_format=Weather)
    assert found.choices[0].message.parsed.city in ("Oslo", "Bø")


def test_a_call_arrives_parsed_in_a_stream_too_and_its_result_is_taken(server):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 99, "seed": 0}
    [whole] = server.chat(**options).choices
    with server.client.chat.completions.stream(model="m", messages=QUESTION, **options) as stream:
        assert "tool_calls.function.arguments.done" in [event.type for event in stream]
        [streamed] = stream.get_final_completion().choices
    for choice in (whole, streamed):
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.role, call.function.name) == ("tool_calls", "assistant", "weather")
        assert Weather(**json.loads(call.function.arguments))
    first = server.chat(**options).usage
    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    second = server.chat([*QUESTION, streamed.message, result], tools=TOOLS).usage
    assert first.prompt_tokens <= second.prompt_tokens_details.cached_tokens < second.prompt_tokens


def test_embeddings_are_the_models_with_length_1(server):
    texts = ["Ann has 3 pens", "é"]
    expected = torch.nn.functional.normalize(server.model.embed(texts))
    for options in ({}, {"encoding_format": "float"}):
        found = server.client.embeddings.create(model="m", input=texts, **options)
        torch.testing.assert_close(torch.tensor([one.embedding for one in found.data]), expected)


def test_models_and_metrics(models):
    with serving(models("dlite")) as server:
        assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("m").id] == ["m"]
        usages = [server.chat(seed=0).usage for _ in range(2)]
        found = server.metrics()
    assert found["generated_tokens_total"] == sum(usage.completion_tokens for usage in usages)
    cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
    assert found["reuse_rate"] == cached / (2 * usages[0].prompt_tokens) > 0.4
    assert (found["time_to_first_token_seconds_count"], found["running"], found["pages_held"]) == (2, 0, 0)
    assert found["drafted_tokens_total"] > 0
