"""What the fork server imports for all of its processes."""

# ruff: noqa: E402, F401
import signal

# Ctrl-C would end the server in the middle of an import. `run_all` passes it on to the commands.
signal.signal(signal.SIGINT, signal.SIG_IGN)

import datasets
import peft
import torch.utils.tensorboard
import transformers.models.qwen3.modeling_qwen3  # and with it most of any other family

import lit_dlm.runs.setting_up
from lit_dlm.config.parser import register_methods

register_methods()
