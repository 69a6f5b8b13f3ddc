"""The adapter against the harness's own `hf` model, and against each method's own `score` and `generate`."""

import pytest
import torch
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from lit_dlm import Autoregressive, Sampler, UserError
from lit_dlm.evaluation.harness import HarnessLM
from lit_dlm.evaluation.harness.sampling import sampler_for
from tests.methods.every_method import decoder
from tests.tiny import stock, tiny, write_rows

PROMPTS = ["Ann has 7 pens , buys 5 ,", "how many ?", "7 + 5 = 12 , 12 - 3 = 9 , so Ann has"]


def requests(*arguments, task="task"):
    return [Instance("", {}, own, 0, (task, index, 1)) for index, own in enumerate(arguments)]


def ours_and_theirs(context=256, their_context=None, **settings):
    model = tiny(Autoregressive, config={"max_position_embeddings": context}).eval()
    theirs = HFLM(stock(model), tokenizer=model.tokenizer, max_length=their_context or context)
    return HarnessLM(model, batch_size=2, **settings), theirs


def test_log_likelihoods_are_the_hf_models():
    ours, theirs = ours_and_theirs()
    pairs = [(prompt, answer) for prompt in ("", "Q: ", "Ann has 7:") for answer in (" 9 pens", "so")]
    found, expected = (lm.loglikelihood(requests(*pairs)) for lm in (ours, theirs))
    assert [score for score, _ in found] == pytest.approx([score for score, _ in expected], abs=1e-3)
    assert [greedy for _, greedy in found] == [greedy for _, greedy in expected]


def test_a_token_that_spans_the_join_costs_the_continuation_nothing():
    ours, _ = ours_and_theirs()
    assert len(ours.tok_encode("Ann has ")) < len(ours.tok_encode("Ann has"))
    [(score, _)] = ours.loglikelihood(requests(("Ann has ", "9 pens ")))
    assert score == pytest.approx(ours.model.score(["Ann has "], ["9 pens "]).item())


def test_is_greedy_holds_of_the_argmax_path_alone():
    ours, theirs = ours_and_theirs()
    context = ours.tok_encode(PROMPTS[0])
    path = theirs.model.generate(torch.tensor([context]), max_new_tokens=3, do_sample=False)[0, -3:].tolist()
    tails = [path[:1], path, [*path[:2], path[2] ^ 1], [path[0] ^ 1, *path[1:]]]
    found = ours._loglikelihood_tokens([(None, context, tail) for tail in tails])
    assert [greedy for _, greedy in found] == [True, True, False, False]


def test_a_text_longer_than_the_context_is_scored_in_the_hf_models_windows():
    ours, theirs = ours_and_theirs(context=16, their_context=15)
    texts = requests((" ".join(PROMPTS * 2),), ("Ann has",))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), abs=1e-3)


def test_each_request_has_its_own_stop_strings_and_length():
    ours, theirs = ours_and_theirs()
    [free] = theirs.generate_until(requests((PROMPTS[0], {"until": [], "max_gen_toks": 12})))
    stop = next(letter for letter in free[len(free) // 2 :] if letter.isascii())
    settings = [{"until": [stop], "max_gen_toks": 12}, {"until": [], "max_gen_toks": 3}, {"max_new_tokens": 7}]
    asked = requests(*((prompt, own) for prompt in PROMPTS for own in settings))
    texts = ours.generate_until(asked)
    assert texts == theirs.generate_until(asked)
    assert texts[0] == free.partition(stop)[0]
    assert ours.figures("task")["tpf"] == 1


def test_repeats_of_a_sampled_request_differ_and_the_seed_fixes_them():
    ours, _ = ours_and_theirs()
    asked = requests((PROMPTS[0], {"do_sample": True, "temperature": 5.0, "max_gen_toks": 8})) * 3
    texts = ours.generate_until(asked)
    assert len(set(texts)) == 3
    assert ours.generate_until(asked) == texts
    assert len(ours.examples["task"][0].answers) == 3


@pytest.mark.parametrize(
    ("asked", "changes"),
    [
        ({}, {}),
        ({"do_sample": False, "temperature": 0.9, "num_beams": 1}, {"temperature": 0}),
        ({"do_sample": True, "top_p": 0.5}, {"top_p": 0.5}),
        ({"until": "x", "max_gen_toks": 3, "max_tokens": 4}, {"stop_strings": ("own", "x"), "max_new_tokens": 3}),
    ],
)
def test_a_request_changes_only_what_it_names(asked, changes):
    own = {"temperature": 0.3, "stop_strings": ("own",), "max_new_tokens": 9}
    assert sampler_for(Sampler(**own), asked, "task") == Sampler(**own | changes)


def test_settings_that_would_be_ignored_are_refused():
    ours, _ = ours_and_theirs()
    with pytest.raises(UserError, match="task asks for num_beams"):
        ours.generate_until(requests(("Ann", {"num_beams": 4})))
    with pytest.raises(UserError, match="exact"):
        HarnessLM(ours.model, draws=8)


def test_chat_prompts_are_the_hf_models():
    ours, theirs = ours_and_theirs()
    turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, "abcd", strict=True)]
    assert ours.apply_chat_template(turns[:3]) == theirs.apply_chat_template(turns[:3])
    assert ours.apply_chat_template(turns, False) == theirs.apply_chat_template(turns, False)


def test_a_prompt_beyond_the_context_is_refused_or_cut_and_counted(caplog):
    long = " ".join(PROMPTS * 2)
    scored, generated = requests((long, " 9"), ("Ann", " has")), requests((long, {"max_gen_toks": 4}))
    ours, theirs = ours_and_theirs(context=16)
    for call, asked in ((ours.loglikelihood, scored), (ours.generate_until, generated)):
        with pytest.raises(UserError, match=r"task, example 0: .* context of 16"):
            call(asked)
    cutting = HarnessLM(ours.model, overlong="cut_start")
    assert cutting.generate_until(generated) == theirs.generate_until(generated)
    cutting.loglikelihood(scored)
    assert cutting.figures() == {"prompts_cut": 1}
    assert "1 of 2 prompts are cut" in caplog.text
    tokens, cutting = ours.tok_encode(long), HarnessLM(ours.model, overlong="cut_middle")
    [expected] = ours.model.generate(tokens[:6] + tokens[-6:], max_new_tokens=4)
    assert cutting.generate_until(generated) == [expected.text]
    assert cutting.examples["task"][0].tokens_cut == len(tokens) - 12


@pytest.mark.parametrize("name", ["block_dlm", "sigma", "self-speculation", "pdd", "dlite"])
def test_every_method_gives_its_own_scores_and_answers(name, tmp_path):
    model = decoder(name, tmp_path)
    options = {} if name == "dlite" else {"draws": 3}
    lm, prompts = HarnessLM(model, **options), [model.codec.encode_text(p, special_tokens=True) for p in PROMPTS]
    answers = model.generate(prompts, max_new_tokens=6, temperature=0, seed=0)

    texts = lm.generate_until(requests(*((prompt, {"max_gen_toks": 6, "do_sample": False}) for prompt in PROMPTS)))
    assert texts == [answer.text for answer in answers]
    figures, stats = lm.figures(), [answer.stats for answer in answers]
    assert figures["tpf"] == pytest.approx(sum(s.new_tokens for s in stats) / sum(s.forwards for s in stats))
    if name in ("dlite", "self-speculation"):
        verified = sum(s.new_tokens - (name == "dlite") for s in stats)  # a target's prefill gives a token
        assert figures["tau"] == verified / sum(s.passes["verify"] for s in stats)
        assert figures["same_as_target"] == 1
        assert "speed_up" in figures
        assert ("decode_speed_up" in figures) == (name == "dlite")
    else:
        assert "speed_up" not in figures

    written = answers[0].token_ids
    tails = [written, [*written[:-1], written[-1] ^ 1]]
    scores, greedy = zip(*lm._loglikelihood_tokens([(None, prompts[0], tail) for tail in tails]), strict=True)
    assert scores == pytest.approx(model.score([prompts[0]] * 2, tails, **options).tolist())
    assert greedy == (True, False)
    expected = model.score([[lm.prefix_token_id]], [prompts[0]], **options).tolist()
    assert lm.loglikelihood_rolling(requests((PROMPTS[0],))) == pytest.approx(expected)


def test_simple_evaluate_takes_the_adapter(tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it runs `pip list`
    rows = [{"text": prompt, "gold": gold} for prompt in PROMPTS for gold in (0, 1)]
    task = {
        "task": "pens",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": write_rows(tmp_path / "rows.jsonl", rows), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": ["9 pens", "12 pens"],
        "doc_to_target": "gold",
    }
    manager, lm = TaskManager(include_defaults=False), ours_and_theirs()[0]
    results = simple_evaluate(model=lm, tasks=[task], task_manager=manager, apply_chat_template=True)
    assert results["results"]["pens"]["acc,none"] == 0.5  # each prompt occurs with both answers
