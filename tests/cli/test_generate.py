import io
import re
import sys

import pytest

import lit_dlm
from lit_dlm.cli import display
from lit_dlm.engine.streaming import Update
from tests.cli.lab import METHODS
from tests.cli.shell import refused, run
from tests.tiny import tiny

QUESTION = "Ann has 2 pens , buys 3 ."


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def saved():
    (model := tiny(lit_dlm.Autoregressive, sampler=lit_dlm.Sampler(max_new_tokens=5))).save("saved")
    return model


@pytest.mark.parametrize("method", METHODS)
def test_a_pipe_gets_the_plain_answer_and_the_figures_go_beside_it(trained, method, capsys):
    run(f"generate runs/lab-{method} --max_new_tokens 9 '{QUESTION}'")
    output, errors = capsys.readouterr()
    [expected] = lit_dlm.load(f"runs/lab-{method}").generate([QUESTION], max_new_tokens=9, seed=0)
    assert output == expected.text + "\n"
    counts = re.escape(f"{expected.stats.new_tokens} token(s) in {expected.stats.forwards} forward(s)")
    assert re.match(rf"\[{counts}, TPF [\d.]+, [\d.,]+ tokens/s", errors.splitlines()[-1])


def test_a_chat_remembers_its_turns_in_the_cache_until_it_starts_again(saved, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", Terminal(f"{QUESTION}\n\nhow many ?\n/new\nhow many ?\n"))
    run("generate saved --system 'so Ann'")
    output, errors = capsys.readouterr()

    def answer(*turns):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": role, "content": text} for role, text in zip(roles, ["so Ann", *turns], strict=False)]
        return saved.generate([messages])[0]

    first = answer(QUESTION)
    assert output == f"{first.text}\n{answer(QUESTION, first.text, 'how many ?').text}\n{answer('how many ?').text}\n"
    assert int(re.search(r"(\d+) of \d+ prompt tokens cached", errors)[1]) >= first.stats.prompt_tokens


def test_a_raw_prompt_from_standard_input_gets_no_template(saved, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("7 + 5 = "))
    run("generate saved - --raw")
    assert capsys.readouterr().out == saved.generate([saved.tokenizer("7 + 5 = ").input_ids])[0].text + "\n"


def test_a_terminal_shows_masks_and_drafts_and_obeys_nothing_in_the_text(monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    with display.display(pause=0) as show:
        show(Update("[bold]\x1b[2J", False, ()))
        show(Update(" kept", True, (None, " open")))
    assert "\x1b[36m░ open" in screen.getvalue()
    assert screen.getvalue().endswith("[bold]\\x1b[2J\x1b[32m kept\x1b[0m\n")
    assert "\x1b[2J" not in screen.getvalue()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required: MODEL"),
        ("saved two words", "put it in quotes"),
        ("saved ' '", "The prompt is empty"),
        ("saved Ann --temperature", "--temperature needs a value"),
        ("saved Ann --temprature 1", "Did you mean model.sampler.temperature?"),
        ("saved Ann --raw --system Ann", "--system needs a chat template"),
    ],
)
def test_mistakes_are_named(saved, arguments, cause, capsys):
    assert cause in refused(f"generate {arguments}", capsys)
