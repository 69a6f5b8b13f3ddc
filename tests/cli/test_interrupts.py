"""Ctrl-C stops a command wherever it lands, also in code whose exceptions Python drops."""

import signal
import subprocess
import sys
import textwrap

import pytest

from tests.tiny import ROOT

SCRIPT = """
import os, signal, sys, time, weakref
from lit_dlm import cli

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it

def ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)

def command(_):
{body}

run, cli._run = cli._run, command
cli.main(["validate"])
"""
PLACES = {
    "finaliser": "type('Doomed', (), {'__del__': ctrl_c})()",
    "weak reference": "reference = weakref.ref(set(), ctrl_c)",
    "fork hook": "os.register_at_fork(after_in_parent=ctrl_c); os.fork() or os._exit(0)",
}


def ran(*lines):
    script = SCRIPT.format(body=textwrap.indent("\n".join(lines), "    "))
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("then", ["time.sleep(10); print('went on')", "return"])
def test_a_ctrl_c_that_python_drops_still_stops_the_command(place, then):
    assert ran(PLACES[place], then) == (128 + signal.SIGINT, "", "Stopped.\n")


def test_a_command_that_handles_ctrl_c_as_the_chat_does_gets_it_once_and_goes_on():
    lines = ["try:", f"    {PLACES['finaliser']}; time.sleep(10)", "except KeyboardInterrupt:", "    print('dropped')"]
    assert ran(*lines) == (0, "dropped\n", "")


def test_a_library_that_catches_ctrl_c_while_it_is_imported_does_not_go_on(tmp_path):
    (tmp_path / "huggingface_hub.py").write_text("import __main__\ntry: __main__.ctrl_c()\nexcept: pass\n")
    assert ran(f"sys.path.insert(0, {str(tmp_path)!r})", "run(['validate'])") == (128 + signal.SIGINT, "", "Stopped.\n")


def test_other_errors_in_a_finaliser_are_shown_as_ever():
    status, _, errors = ran("type('Doomed', (), {'__del__': lambda _: 1 / 0})()")
    assert status == 0
    assert "ZeroDivisionError" in errors
