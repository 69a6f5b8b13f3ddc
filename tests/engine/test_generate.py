"""`generate`, under autoregressive decoding, against `transformers.generate`."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lit_dlm
from lit_dlm import Autoregressive, UserError
from lit_dlm.engine.scheduling import groups, scheduler
from tests.tiny import SMOL, random_tokens, stock, tiny

PROMPTS = [random_tokens(length) for length in (3, 21, 8, 1, 13, 5)]


def greedy(plain, prompt, count, **settings):
    ids = torch.tensor([prompt])
    output = plain.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **settings)
    return output[0, len(prompt) :].tolist()


def with_stop_tokens(model, tokens):
    model.backbone.transformer.generation_config.eos_token_id = tokens
    model.__dict__.pop("codec", None)
    return model


@pytest.mark.parametrize("config", [{}, {"sliding_window": 6}])
@pytest.mark.parametrize("batch_size", [1, 4, 16])
def test_rows_that_end_at_different_times_get_the_tokens_of_transformers(batch_size, config, monkeypatch):
    monkeypatch.setattr(groups, "PREFILL_CHUNK", 5)
    monkeypatch.setattr(scheduler, "PREFILL_BUDGET", 12)
    model = tiny(Autoregressive, "mistral", config)
    plain = stock(model)
    stops = [greedy(plain, PROMPTS[0], 5)[-1], greedy(plain, PROMPTS[2], 1)[0]]
    expected = [greedy(plain, prompt, 12, eos_token_id=stops) for prompt in PROMPTS]
    results = with_stop_tokens(model, stops).generate(PROMPTS, max_new_tokens=12, batch_size=batch_size)
    assert [result.token_ids for result in results] == expected
    assert [result.finish_reason for result in results] == ["stop" if e[-1] in stops else "length" for e in expected]
    assert {"stop", "length"} == {result.finish_reason for result in results}
    assert all(result.stats.tpf == 1 for result in results)


def test_the_counters_are_the_passes_that_ran(monkeypatch):
    monkeypatch.setattr(groups, "PREFILL_CHUNK", 40)
    model, widths = tiny(Autoregressive), []
    model.backbone.register_forward_pre_hook(lambda _, args: widths.append(len(args[0])))
    stats = model.generate([random_tokens(100)], max_new_tokens=4)[0].stats
    assert widths == [40, 40, 20, 1, 1, 1]
    assert (stats.prompt_tokens, stats.new_tokens, stats.forwards) == (100, 4, 4)
    assert stats.passes == {"prefill": 3, "decode": 3}


def test_a_seeded_sample_depends_on_the_prompt_and_not_on_the_batch():
    model, settings = tiny(Autoregressive), {"temperature": 1.0, "max_new_tokens": 10}

    def sample(prompts, seed):
        return [result.token_ids for result in model.generate(prompts, seed=seed, batch_size=4, **settings)]

    assert sample(PROMPTS, 1) == [sample([prompt], 1)[0] for prompt in PROMPTS]
    assert sample(PROMPTS, 1) != sample(PROMPTS, 2)
    assert sample(PROMPTS, None) != sample(PROMPTS, None)
    first, repeat = sample([PROMPTS[0]] * 2, 1)
    assert first != repeat


def test_a_row_ends_with_length_at_the_end_of_the_context():
    model = tiny(Autoregressive, config={"max_position_embeddings": 16})
    long, short = model.generate([random_tokens(13), random_tokens(2)], max_new_tokens=8)
    assert (len(long.token_ids), long.finish_reason, len(short.token_ids)) == (3, "length", 8)
    with pytest.raises(UserError, match=r"Prompt 1 has 16 tokens.*context of 16"):
        model.generate([random_tokens(3), random_tokens(16)])


@pytest.mark.parametrize(("stop", "tokens"), [("\n\n", 8), ("<|user|>", 7)])
def test_a_stop_string_of_several_tokens_or_a_special_one_ends_the_row_and_is_left_out(stop, tokens):
    model = tiny(Autoregressive)
    script = iter(model.codec.encode_text(f"é one{stop}two", special_tokens=False))
    model.backbone.logits = lambda hidden: torch.eye(model.backbone.vocab_size)[[next(script)]]
    [result] = model.generate("hello", stop_strings=[stop, "never"])
    assert (result.text, result.finish_reason, result.stats.new_tokens) == ("é one", "stop", tokens)


def test_a_session_reads_only_what_has_changed():
    model = tiny(Autoregressive)
    plain, session, first = stock(model), model.session(max_new_tokens=6), random_tokens(9)
    second = first + session.generate(first).token_ids + random_tokens(4)
    edited = [*second[:4], 251, *second[5:]]
    for prompt, reused in [(second, 14), (second, 18), (edited, 4)]:
        result = session.generate(prompt)
        assert (result.token_ids, result.stats.reused_tokens) == (greedy(plain, prompt, 6), reused)
    with torch.no_grad():
        model.backbone.transformer.model.embed_tokens.weight.neg_()
    assert session.generate(edited).token_ids == greedy(stock(model), edited, 6)


def test_strings_messages_and_ids_are_the_same_prompt():
    model, messages = tiny(Autoregressive), [{"role": "user", "content": "hi"}]
    ids = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    forms = ["hi", ["hi"], messages, [messages], ids, [ids], torch.tensor([ids])]
    expected = greedy(stock(model), ids, 4)
    assert all([r.token_ids for r in model.generate(form, max_new_tokens=4)] == [expected] for form in forms)
    assert model.generate([]) == []


def test_running_out_of_memory_names_the_settings_to_lower():
    model = tiny(Autoregressive)
    model.backbone.logits = lambda hidden: torch.empty(2**50)
    with pytest.raises(UserError, match=r"out of memory.*batch_size or max_new_tokens"):
        model.generate("hi")


def test_an_unknown_setting_lists_the_known_ones():
    with pytest.raises(UserError, match=r"no setting 'max_tokens'.*max_new_tokens"):
        tiny(Autoregressive).generate("hi", max_tokens=3)


@pytest.mark.slow
def test_smollm2_gives_the_greedy_tokens_of_transformers_alone_and_in_a_ragged_batch():
    questions = ["Say hi.", "What is the capital of France?", "Write two sentences on why the sky looks blue by day."]
    plain, tokenizer = (
        AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(SMOL),
    )
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    expected = [greedy(plain, prompt, 40) for prompt in prompts]
    model = lit_dlm.load(SMOL, device="cpu")
    assert [result.token_ids for result in model.generate(questions, max_new_tokens=40)] == expected
    assert [model.generate([question], max_new_tokens=40)[0].token_ids for question in questions] == expected
