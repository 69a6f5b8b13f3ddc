"""The files of TensorBoard's projector. torch's own writer would keep every step's, and let a token break its table."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from lightning import Trainer
from torch import Tensor

from lit_dlm.callbacks.reporting import boards
from lit_dlm.errors import UserError
from lit_dlm.escaping import for_terminal
from lit_dlm.storage.atomic import replacing

log = logging.getLogger(__name__)

# The step is in the name because TensorBoard caches a tensor by its name.
CONFIG = """\
embeddings {{
  tensor_name: "embeddings_at_step_{step}"
  tensor_path: "projector/tensors.tsv"
  metadata_path: "projector/metadata.tsv"
}}
"""


def log_embeddings(trainer: Trainer, table: Tensor, texts: Sequence[str]) -> None:
    """Show the rows of `table` [n, d] in TensorBoard's projector with these labels, in place of any earlier ones."""
    for board in boards(trainer):
        write_projector(Path(board.log_dir), table, texts, trainer.global_step)


def write_projector(folder: Path, table: Tensor, texts: Sequence[str], step: int) -> None:
    files = {
        "projector/tensors.tsv": "".join("\t".join(f"{x:.6g}" for x in row) + "\n" for row in table.tolist()),
        "projector/metadata.tsv": "token\tid\n" + "".join(f"{_label(text)}\t{id}\n" for id, text in enumerate(texts)),
        "projector_config.pbtxt": CONFIG.format(step=step),
    }
    try:
        for name, content in files.items():
            with replacing(folder / name) as partial:
                partial.write_text(content, encoding="utf-8")
    except UserError as error:
        log.warning(f"{error} Training goes on.")


def _label(text: str) -> str:
    """In quotes, or the projector would take a token for a number or a blank line. No tab, line end or HTML tag."""
    quoted = for_terminal(json.dumps(text, ensure_ascii=False))
    return re.sub(r"<(?=[A-Za-z/!?])|[\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", quoted)
