"""A method's `embed`, as an encoder that `mteb.evaluate` takes."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from lit_dlm.backbone.model import Backbone
from lit_dlm.data.chat.codec import Codec
from lit_dlm.data.token_cache.long_text import encode_any_text
from lit_dlm.digests import digest
from lit_dlm.errors import UserError, explain_out_of_memory, require
from lit_dlm.storage.fingerprint import fingerprint_weights

try:
    from mteb.models.abs_encoder import AbsEncoder
    from mteb.models.model_meta import ModelMeta, ScoringFunction
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "mteb":
        raise
    raise UserError("MTEB is not installed: in lit-dlm's folder, run `pip install -e '.[mteb]'`.") from error

log = logging.getLogger(__name__)


class Embedder(Protocol):
    @property
    def backbone(self) -> Backbone: ...

    @property
    def codec(self) -> Codec: ...

    def embed(self, texts: Sequence[list[int]], *, batch_size: int) -> Tensor: ...

    def settings(self) -> dict[str, Any]: ...


@dataclass
class TextCounts:
    """A text counts each time that mteb asks for it."""

    texts: int = 0
    truncated: int = 0
    empty: int = 0

    def add(self, other: "TextCounts") -> None:
        self.texts += other.texts
        self.truncated += other.truncated
        self.empty += other.empty


class MTEBEncoder(AbsEncoder):
    """Raw texts, with no instruction or chat template, as the mean of the last layer. Similarity is the cosine."""

    def __init__(self, model: Embedder, *, max_length: int | None = None) -> None:
        """
        Args:
            model: Any method, as from `lit_dlm.load`.
            max_length: A longer text keeps this many of its first tokens. By default the model's context.
        """
        context = model.backbone.context_length
        self.model = model
        self.max_length = context if max_length is None else max_length
        require(
            1 <= self.max_length <= context,
            f"max_length must be from 1 to the model's context of {context}, not {self.max_length}.",
        )
        #: By the task's name.
        self.counts: dict[str, TextCounts] = defaultdict(TextCounts)
        self._described: tuple[tuple[int, int], ModelMeta] | None = None

    @property
    def mteb_model_meta(self) -> ModelMeta:
        """mteb's cache goes by name and revision, so the revision follows the weights, also through training."""
        backbone = self.model.backbone
        state = (backbone.weights_version(), self.max_length)
        if self._described is None or self._described[0] != state:
            known = {
                "name": f"lit-dlm/{type(self.model).__name__}",
                "revision": _fingerprint(self.model, self.max_length),
                "max_tokens": self.max_length,
                "embed_dim": backbone.transformer.config.hidden_size,
                "similarity_fn_name": ScoringFunction.COSINE,
                "use_instructions": False,
                "framework": ["PyTorch"],
            }
            self._described = state, ModelMeta.create_empty(known)
        return self._described[1]

    def encode(self, inputs: Iterable[Mapping[str, Any]], *, task_metadata: Any, **options: Any) -> np.ndarray:
        """Batches with a list under `text` → [texts, hidden size], in fp32."""
        require(options.get("precision") in (None, "float32"), "Embeddings are float32: leave `precision` out.")
        task, counts = task_metadata.name, TextCounts()
        parts = [torch.empty(0, self.model.backbone.transformer.config.hidden_size)]
        hidden = None if options.get("show_progress_bar", True) else True  # None shows it on a terminal only
        for batch in tqdm(inputs, desc=task, unit="batch", leave=False, disable=hidden):
            encoded = [self._token_ids(text, counts) for text in batch["text"]]
            with explain_out_of_memory(f"embedding the texts of {task}", "batch_size or max_length"):
                parts.append(self.model.embed(encoded, batch_size=len(encoded)))
            require(parts[-1].isfinite().all(), f"{task}: an embedding is not finite; check the weights and dtype.")
        self.counts[task].add(counts)
        if counts.truncated:
            log.warning(f"{task}: {counts.truncated:,} of {counts.texts:,} texts were cut to {self.max_length} tokens.")
        if counts.empty:
            log.warning(f"{task}: {counts.empty:,} of {counts.texts:,} texts are empty, and were embedded as EOS.")
        return torch.cat(parts).numpy()

    def _token_ids(self, text: str, counts: TextCounts) -> list[int]:
        counts.texts += 1
        token_ids = encode_any_text(text, self.model.codec, special_tokens=True) if text.strip() else []
        if not token_ids:
            # Leaving it out would shift the rows, and a vector of zeros has no cosine.
            counts.empty += 1
            return [self.model.codec.eos_token_id]
        counts.truncated += len(token_ids) > self.max_length
        return token_ids[: self.max_length]


def _fingerprint(model: Embedder, max_length: int) -> str:
    """Of all that decides an embedding, and not of where the model is stored."""
    backbone, method = model.backbone, model.settings()
    config = backbone.transformer.config.to_dict()
    described = {
        # The class decides the attention: the same weights embed differently under another method.
        "method": method["class_path"],
        "settings": _without(method["init_args"], "backbone", "target", "sampler", "optimizer"),
        "config": _without(config, "_name_or_path", "transformers_version"),
        "weights": fingerprint_weights(backbone.state_dict()),
        "dtype": str(backbone.dtype),
        "tokenizer": model.codec.fingerprint,
        "max_length": max_length,
    }
    return digest(described)


def _without(settings: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}
