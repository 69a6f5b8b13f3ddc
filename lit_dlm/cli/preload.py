"""What the fork server imports for all of its processes."""

import signal
from importlib import import_module

# Ctrl-C would end the server in the middle of an import. `Processes` passes it on to the commands.
signal.signal(signal.SIGINT, signal.SIG_IGN)

# Qwen3 brings with it most of any other family.
for name in ("datasets", "peft", "torch.utils.tensorboard", "transformers.models.qwen3.modeling_qwen3"):
    import_module(name)
import_module("lit_dlm.cli.commands")
import_module("lit_dlm.cli.parser").register_methods()
