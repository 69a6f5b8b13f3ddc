"""Log-probabilities, penalties and grammars, for every decoder that has a next-token distribution."""

import json
from collections import Counter
from functools import cache

import jsonschema
import pytest
import torch
from scipy.stats import chisquare
from tokenizers import Tokenizer
from tokenizers.decoders import Metaspace
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from lit_dlm import Autoregressive, UserError
from lit_dlm.data.chat.codec import Codec
from lit_dlm.engine.asking.reading import Reading
from lit_dlm.engine.steering import Steering
from tests.data.chat.templates import CALLING
from tests.methods.every_method import decoder
from tests.tiny import random_tokens, stock, tiny

LEFT_TO_RIGHT = ["autoregressive", "self-speculation", "dlite", "example"]
GREEDY = {"temperature": 0, "max_new_tokens": 12}
PROMPT = random_tokens(6)
SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Bø"]}},
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}, {"name": "time"}]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda name: decoder(name, tmp_path_factory.mktemp("model")))


@pytest.fixture(params=LEFT_TO_RIGHT)
def model(request, models):
    return models(request.param)


@torch.no_grad()
def logits_after(plain, token_ids):
    return plain(torch.tensor([token_ids])).logits[0, -1]


def test_logprobs_are_those_of_transformers_and_change_no_token(model):
    [answer], plain = model.generate([PROMPT], max_new_tokens=12, seed=1, logprobs=3), stock(model)
    assert answer.token_ids == model.generate([PROMPT], max_new_tokens=12, seed=1)[0].token_ids
    assert [one.token_id for one in answer.logprobs] == answer.token_ids
    for place, one in enumerate(answer.logprobs):
        expected = logits_after(plain, PROMPT + answer.token_ids[:place]).log_softmax(-1)
        assert one.logprob == pytest.approx(float(expected[one.token_id]), abs=1e-3)
        assert list(one.top) == expected.topk(3).indices.tolist()


def test_the_repetition_penalty_is_that_of_transformers(model):
    expected = stock(model).generate(torch.tensor([PROMPT]), max_new_tokens=12, repetition_penalty=0.2)[0, 6:].tolist()
    [penalised], [plain] = (model.generate([PROMPT], **GREEDY, repetition_penalty=one) for one in (0.2, 1))
    assert penalised.token_ids == expected != plain.token_ids


def penalised(logits, answer, bias):
    """By OpenAI's formula, with a presence penalty of 0.7 and a frequency penalty of 0.4."""
    for token, count in Counter(answer).items():
        logits[token] -= 0.7 + 0.4 * count
    for token, value in bias.items():
        logits[token] += value
    return logits


@pytest.mark.slow
def test_steered_samples_have_the_enumerated_distribution_whatever_was_drafted(model):
    plain, bias, law = stock(model), {PROMPT[0]: 60.0, PROMPT[1]: 60.0}, {(): 1.0}
    for _ in range(4):
        after = {
            start: (penalised(logits_after(plain, [*PROMPT, *start]), start, bias) / 2).softmax(-1) for start in law
        }
        law = {(*start, token): p * float(after[start][token]) for start, p in law.items() for token in bias}
    options = {"logit_bias": bias, "presence_penalty": 0.7, "frequency_penalty": 0.4, "temperature": 2, "seed": 0}
    answers = model.generate([PROMPT] * 3000, batch_size=100, max_new_tokens=4, top_k=0, top_p=1, **options)
    seen = Counter(tuple(answer.token_ids) for answer in answers)
    assert seen.keys() <= law.keys()
    assert chisquare([seen[one] for one in law], [3000 * p / sum(law.values()) for p in law.values()]).pvalue > 1e-3


def test_greedy_penalties_follow_openais_formula(model):
    plain, bias, expected = stock(model), dict.fromkeys(PROMPT[:3], 9.0), []
    for _ in range(12):
        expected.append(int(penalised(logits_after(plain, PROMPT + expected), expected, bias).argmax()))
    [answer] = model.generate([PROMPT], **GREEDY, logit_bias=bias, presence_penalty=0.7, frequency_penalty=0.4)
    assert answer.token_ids == expected


def test_an_answer_fits_its_schema_and_drafts_do_not_change_it(model):
    prompts = [json.dumps({"city": "Oslo", "days": days}) for days in range(3)]  # for the prompt matches to draft from
    for answer in model.generate(prompts, json_schema=SCHEMA, seed=0):
        jsonschema.validate(json.loads(answer.text), SCHEMA)
        assert answer.finish_reason == "stop"
    drafted = model.generate(prompts, json_schema=SCHEMA, temperature=0)
    plain = model.generate(prompts, json_schema=SCHEMA, temperature=0, sampler=model.sampler.plain())
    assert [answer.token_ids for answer in drafted] == [answer.token_ids for answer in plain]


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("family", CALLING)
def test_a_forced_call_is_written_in_the_templates_form_and_read_back(family, special):
    model = tiny(Autoregressive, config={"vocab_size": 340}).eval()
    model.tokenizer.chat_template = CALLING[family]
    model.tokenizer.add_tokens(["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"] * special, special_tokens=True)
    options = {"tools": TOOLS, "temperature": 1, "seed": 0, "parallel_tool_calls": False}
    for answer in model.generate(["a"] * 2, tool_choice={"function": {"name": "weather"}}, **options):
        [call] = answer.message["tool_calls"]
        assert (answer.message["content"], call["function"]["name"]) == ("", "weather")
        jsonschema.validate(call["function"]["arguments"], SCHEMA)
    answers = model.generate(["a"] * 12, tool_choice="required", **options | {"temperature": 50})
    assert {answer.message["tool_calls"][0]["function"]["name"] for answer in answers} == {"weather", "time"}
    [free] = model.generate("a", max_new_tokens=5, **options)
    assert free.message["content"]


def test_a_schema_holds_after_the_thought_that_the_prompt_opens():
    model = tiny(Autoregressive, config={"vocab_size": 340}).eval()
    model.tokenizer.chat_template += "{{ '<think>\n' * add_generation_prompt }}"
    model.tokenizer.add_tokens(["</think>"])
    [closing] = model.tokenizer.encode("</think>")
    [answer] = model.generate("a", json_schema=SCHEMA, logit_bias={closing: 2, 65: 9}, frequency_penalty=1)
    assert answer.message["reasoning_content"]
    jsonschema.validate(json.loads(answer.message["content"]), SCHEMA)


def test_a_tokenizers_own_description_of_its_answers_is_used():
    model = tiny(Autoregressive).eval()
    model.tokenizer.chat_template = CALLING["llama"].replace("parameters", "with")
    call = {"open": '"', "close": '"', "content": "text", "repeats": True}
    call["transform"] = {"type": "function", "function": {"name": "{content}", "arguments": {}}}
    model.tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": call}}
    quote, letter = model.tokenizer.encode('"q')
    [answer] = model.generate(
        "a", tools=TOOLS, max_new_tokens=2, logit_bias={quote: 99, letter: 70}, presence_penalty=99
    )
    assert answer.message["tool_calls"][0]["function"] == {"name": "q", "arguments": {}}


def test_a_session_takes_settings_for_one_call_and_continues_a_message(models):
    model, messages = (
        models("autoregressive"),
        [{"role": "user", "content": "a"}, {"role": "assistant", "content": "so"}],
    )
    session, prompt = model.session(**GREEDY), model.codec.encode_prompt(messages[:1]) + model.tokenizer.encode("so")
    continued = session.generate(messages, continue_final_message=True, max_new_tokens=3)
    assert continued.token_ids == session.generate(prompt).token_ids[:3]
    assert [len(answer.token_ids) for answer in session.generate_all(list(prompt) for _ in range(2))] == [12, 12]


def test_a_continuation_keeps_the_space_that_sentencepiece_drops():
    backend = Tokenizer(WordLevel({"▁Hello": 0, "▁world": 1}, "▁world"))
    backend.decoder = Metaspace()
    codec = Codec(PreTrainedTokenizerFast(tokenizer_object=backend), stop_token_ids=[])
    assert [Reading(codec, (), None, follows).finish([1])[0].value for follows in (None, 0)] == ["world", " world"]


@pytest.mark.parametrize(("family", "text"), [("hermes", "a<tool_call>{}"), ("llama", "<think></think>{}")])
def test_a_strict_call_cannot_be_spelt_as_text(family, text):
    model = tiny(Autoregressive, config={"vocab_size": 340}).eval()
    model.tokenizer.chat_template, spelt = CALLING[family], model.tokenizer.encode(text)
    model.tokenizer.add_tokens(["<tool_call>"], special_tokens=True)
    unusual = {"name": "g", "parameters": {"properties": {"a": {"uniqueItems": True}}}}
    [ticket] = model.engine().prepare(["a"], {"tools": [{"name": "f", "strict": True}, unusual]})
    assert ticket.job.request.steering._matcher.validate_tokens(spelt) == len(spelt) - 3  # up to the marker's end


def test_a_fault_in_one_rows_steering_leaves_the_others(model, monkeypatch):
    [alone], engine = model.generate([PROMPT], **GREEDY), model.engine(**GREEDY)
    monkeypatch.setattr(Steering, "adjust", lambda *_: 1 / 0)
    ids, ends = [engine.add(PROMPT, logprobs=0), engine.add(PROMPT)], {}
    while engine.is_busy:
        ends |= {progress.request_id: progress for progress in engine.step()}
    assert isinstance(ends[ids[0]].error, ZeroDivisionError)
    assert ends[ids[1]].result.token_ids == alone.token_ids


@pytest.mark.parametrize("name", ["block_dlm", "sigma", "pdd"])
def test_diffusion_refuses_what_needs_a_next_token(models, name):
    for options in ({"logprobs": 0}, {"presence_penalty": 1}, {"tool_choice": "required", "tools": TOOLS}):
        with pytest.raises(UserError, match=f"{next(iter(options))} needs tokens to be chosen from left to right"):
            models(name).generate("a", **options)
