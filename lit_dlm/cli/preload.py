"""What the parent of `Processes` imports for all of them."""

import datasets  # noqa: F401
import peft  # noqa: F401
import torch.utils.tensorboard  # noqa: F401
import transformers.models.qwen3.modeling_qwen3  # noqa: F401  and with it most of any other family

import lit_dlm.cli.commands  # noqa: F401
from lit_dlm.cli.parser import register_methods

register_methods()
