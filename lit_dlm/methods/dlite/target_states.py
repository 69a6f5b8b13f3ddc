"""What the frozen target computes on training text."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lit_dlm.backbone.losses import map_chunks
from lit_dlm.backbone.model import Backbone
from lit_dlm.data.batching.batch import Documents


class TargetStates(NamedTuple):
    features: Tensor  # [N, layers, H]; the last layer is after the final norm
    best: Tensor  # [N] the argmax for the next token, where this one is supervised
    log_normaliser: Tensor  # [N] of those logits


class TargetReader:
    """Runs the target on the fly, and remembers the first documents that fit into `cache_bytes`."""

    def __init__(self, target: Backbone, layers: Sequence[int], cache_bytes: float) -> None:
        self._target, self._layers, self._room = target, layers, cache_bytes
        self._cache: dict[tuple[bytes, ...], TargetStates] = {}

    def __call__(self, documents: Documents) -> TargetStates:
        texts = _trunks_with_branches(documents)
        keys = [tuple(part.numpy().tobytes() for part in text) for text in texts]
        found = {key: self._cache[key] for key in keys if key in self._cache}
        new = {key: text for key, text in zip(keys, texts, strict=True) if key not in found}
        if self._target.must_run(bool(new)) and not new:
            self._read(Documents.from_lists([[0]], [[False]]))  # so that the other ranks get this one's shards
        if new:
            token_ids, supervised, lengths, shared = map(torch.cat, zip(*new.values(), strict=True))
            sizes = [len(text[0]) for text in new.values()]
            states = self._read(Documents(token_ids, supervised, lengths, shared if shared.any() else None))
            for key, *parts in zip(new, *(tensor.split(sizes) for tensor in states), strict=True):
                found[key] = TargetStates(*parts)
                if (size := sum(part.nbytes for part in parts)) <= self._room:
                    self._cache[key] = TargetStates(*(part.to("cpu", copy=True) for part in parts))
                    self._room -= size
        # Concatenating also takes the tensors out of inference mode.
        columns = zip(*(found[key] for key in keys), strict=True)
        return TargetStates(*(torch.cat([part.to(self._target.device) for part in parts]) for parts in columns))

    def _read(self, documents: Documents) -> TargetStates:
        target = self._target

        def of_chunk(hidden: Tensor) -> Tensor:
            logits = target.logits(hidden)
            return torch.stack([logits.argmax(-1).float(), logits.logsumexp(-1)], dim=-1)

        with target.inference():
            features = target(documents.token_ids, documents.causal_layout(), layers=self._layers)
            summary, wanted = features.new_zeros(len(features), 2, dtype=torch.float32), documents.supervised
            summary[wanted] = map_chunks(of_chunk, features[wanted, -1], width=target.vocab_size)
            return TargetStates(features, summary[:, 0].long(), summary[:, 1])


def _trunks_with_branches(documents: Documents) -> list[tuple[Tensor, ...]]:
    """The token ids, flags, lengths and shared tokens of each. A branch's states depend on its trunk."""
    shared = torch.zeros_like(documents.lengths) if documents.shared is None else documents.shared
    trunks = (shared == 0).nonzero()[1:, 0]
    by_token = (x.tensor_split(documents.starts[trunks]) for x in (documents.token_ids, documents.supervised))
    return list(zip(*by_token, *(x.tensor_split(trunks) for x in (documents.lengths, shared)), strict=True))
