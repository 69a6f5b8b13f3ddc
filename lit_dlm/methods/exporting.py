"""What a method tells `export`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lit_dlm.engine.sampler import Sampler

PLAIN_MODEL = "lit_dlm.Autoregressive"


@dataclass(frozen=True)
class Export:
    """What other programs get of a model: by default its backbone, without the method's other weights.

    Making one reads no weight, so that `fit` can ask for it at its start.
    """

    #: For the model card, in Markdown: what the folder is, and what it leaves out.
    summary: str
    #: For the model card, in Markdown: how another program opens it.
    usage: str
    #: The method that `lit_dlm.load` opens the folder as, its sampler, and its other arguments.
    class_path: str
    sampler: Sampler
    init_args: Mapping[str, Any] = field(default_factory=dict)
    #: To `config.json`.
    config_changes: Mapping[str, Any] = field(default_factory=dict)
    #: Further files, by name.
    files: Mapping[str, str] = field(default_factory=dict)
    #: Shown by the command and on the card.
    warnings: tuple[str, ...] = ()
    #: Writes a config and weights of this dtype into a folder, in place of the backbone's.
    write: Callable[[Path, torch.dtype], None] | None = None
    #: The shell commands that serve the folder of this name, which they have to quote.
    commands: Callable[[str], str] | None = None


_STOCK_USAGE = """\
```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("path/to/this/folder")
tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
```"""


def causal_export(sampler: Sampler, summary: str) -> Export:
    """For a backbone that predicts the next token. Of the sampler, it keeps the settings that all samplers have."""
    return Export(summary, _STOCK_USAGE, PLAIN_MODEL, sampler.plain())
