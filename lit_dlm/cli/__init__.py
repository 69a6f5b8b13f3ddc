"""The command line. Nothing heavy is imported until a command needs it."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from lit_dlm.cli.interrupts import insisting_on_ctrl_c, leaving_on_ctrl_c
from lit_dlm.errors import Interrupted, SharedError, UserError, did_you_mean
from lit_dlm.escaping import for_terminal
from lit_dlm.program import COMMANDS, is_first_process, package_version, program

USAGE = """\
usage: {program} COMMAND [--config FILE] [--key value ...]
       {program} --version

{commands}

`{program} COMMAND --help` lists a command's settings, and
`{program} fit --model.help lit_dlm.BlockDLM` those of a method.
Set LIT_DLM_TRACEBACK=1 to see where an error came from."""
STOPPED = "Stopped."

STARTING_OTHERS = ("sweep", "demo")


def main(args: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if args is None else args)
    if not args or args[0] in ("-h", "--help"):
        commands = "\n".join(f"  {name:<9} {summary}" for name, summary in COMMANDS.items())
        print(USAGE.format(program=program(), commands=commands))
        return
    if args[0] == "--version":
        print(f"lit-dlm {package_version()}")
        return
    try:
        with insisting_on_ctrl_c():
            _run(args)
    except BrokenPipeError:
        # The reader has what it wanted, as after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except (UserError, OSError) as error:
        if os.environ.get("LIT_DLM_TRACEBACK"):
            raise
        _leave(f"error: {' '.join(str(error).split())}", 2, once=isinstance(error, SharedError))
    except RecursionError:
        if os.environ.get("LIT_DLM_TRACEBACK"):
            raise
        _leave("error: A flag's value or a file is nested too deeply. LIT_DLM_TRACEBACK=1 shows where.", 2, once=False)
    except Interrupted as stop:
        _leave(str(stop), stop.exit_status, once=True)
    except KeyboardInterrupt:
        _leave(STOPPED, 130, once=True)


def _leave(message: str, status: int, *, once: bool) -> NoReturn:
    _say(message, once=once)
    raise SystemExit(status) from None


def _say(message: str, *, once: bool) -> None:
    if is_first_process() or not once:
        sys.stderr.write(f"{for_terminal(message)}\n")  # in one piece, or the ranks' lines would run into each other


def _run(args: list[str]) -> None:
    if args[0] not in COMMANDS:
        choices = f"Choose from {', '.join(COMMANDS)}."
        raise UserError(f"Unknown command {args[0]!r}.{did_you_mean(args[0], COMMANDS, choices)}")
    # Every step has other shapes. oneDNN would keep a kernel for each, and fragment the heap by gigabytes.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")
    with leaving_on_ctrl_c(lambda: _say(STOPPED, once=True)):
        if args[0] in STARTING_OTHERS and not {"-h", "--help"}.intersection(args):
            from lit_dlm.runs.processes import fork_server

            fork_server.started()  # so that its imports run beside ours
        from lit_dlm.console import set_up_console

        set_up_console()
        command = import_module(f"lit_dlm.cli.commands.{args[0]}")
    command.main(args)
