"""The command line. Nothing heavy is imported until a command needs it."""

import os
import sys
from collections.abc import Sequence

from lit_dlm.errors import UserError

USAGE = """\
usage: {program} COMMAND [--config FILE] [--key value ...]

  fit       Train a model, or resume its run
  validate  Measure a model's loss or bound on validation data
  test      Answer questions, and report accuracy and speed
  predict   Answer prompts into a JSON Lines file
  demo      Train and compare the methods on the built-in task

`{program} COMMAND --help` lists a command's settings, and
`{program} fit --model.help lit_dlm.BlockDLM` those of a method.
Set LIT_DLM_TRACEBACK=1 to see where an error came from."""

COMMANDS = ("fit", "validate", "test", "predict", "demo")


def main(args: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if args is None else args)
    if not args or args[0] in ("-h", "--help"):
        print(USAGE.format(program=program()))
        return
    try:
        _run(args)
    except (UserError, OSError) as error:
        if os.environ.get("LIT_DLM_TRACEBACK"):
            raise
        print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
        raise SystemExit(2) from None


def program() -> str:
    """What the user typed to get here."""
    return "python main.py" if sys.argv[0].endswith("main.py") else "lit-dlm"


def _run(args: list[str]) -> None:
    if args[0] not in COMMANDS:
        raise UserError(f"Unknown command {args[0]!r}: choose from {', '.join(COMMANDS)}.")
    # Every step has other shapes. oneDNN would keep a kernel for each, and fragment the heap by gigabytes.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")
    from lit_dlm.cli.console import set_up_console

    set_up_console()
    if args[0] == "demo":
        from lit_dlm.cli.demo import demo

        demo(args[1:])
    else:
        from lit_dlm.cli.commands import CLI

        CLI(args)
