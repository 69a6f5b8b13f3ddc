"""What the frozen target computes on training text."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lit_dlm.backbone.kv.cache import KVCache
from lit_dlm.backbone.losses import map_chunks
from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.transfer import upload
from lit_dlm.data.batching.batch import Documents

#: The target reads no more at once, so that a long document costs little more than its keys and values.
TOKENS_PER_PASS = 8192


class TargetStates(NamedTuple):
    features: Tensor  # [N, layers, H]; the last layer is after the final norm
    best: Tensor  # [N] the argmax for the next token, where this one is supervised
    log_normaliser: Tensor  # [N] of those logits

    def at(self, rows: Tensor) -> "TargetStates":
        return TargetStates(*(x[upload(rows, x.device)] for x in self))


class _Text(NamedTuple):
    """A trunk with its branches, whose states depend on it."""

    token_ids: Tensor
    supervised: Tensor
    lengths: Tensor
    shared: Tensor

    def key(self) -> tuple[bytes, ...]:
        return tuple(part.numpy().tobytes() for part in self)


class TargetReader:
    """Runs the target on the fly, and remembers the first documents that fit into `cache_bytes`."""

    def __init__(self, target: Backbone, layers: Sequence[int], cache_bytes: float) -> None:
        self._target, self._layers, self._room = target, layers, cache_bytes
        self._cache: dict[tuple[bytes, ...], TargetStates] = {}

    def __call__(self, documents: Documents, wanted: Tensor | None = None) -> TargetStates:
        """Of the `wanted` [N] tokens, by default all. The others' states are dropped after each pass."""
        texts = _trunks_with_branches(documents)
        wanted = torch.ones_like(documents.supervised) if wanted is None else wanted
        keys, masks = [text.key() for text in texts], wanted.split([len(text.token_ids) for text in texts])
        new = [place for place, key in enumerate(keys) if key not in self._cache]
        remembered = self._choose_to_remember({keys[place]: texts[place] for place in new})
        # Later epochs have other anchors.
        kept = [masks[place] | (keys[place] in remembered) for place in new]
        found = dict(zip(new, self._read([texts[place] for place in new], kept), strict=True))
        parts = []
        for place, (key, mask) in enumerate(zip(keys, masks, strict=True)):
            if key in remembered:
                self._cache[key] = TargetStates(*(x.to("cpu", copy=True) for x in found[place]))
            parts.append(self._cache[key].at(mask.nonzero()[:, 0]) if key in self._cache else found[place])
        # Concatenating also takes the tensors out of inference mode.
        columns = zip(*parts, strict=True)
        return TargetStates(*(torch.cat([upload(x, self._target.device) for x in column]) for column in columns))

    def _choose_to_remember(self, texts: dict[tuple[bytes, ...], _Text]) -> set[tuple[bytes, ...]]:
        table, chosen = self._target.token_embeddings, set()
        bytes_per_token = len(self._layers) * table.shape[1] * table.dtype.itemsize + 12
        for key, text in texts.items():
            if (size := len(text.token_ids) * bytes_per_token) <= self._room:
                self._room -= size
                chosen.add(key)
        return chosen

    def _read(self, texts: Sequence[_Text], kept: Sequence[Tensor]) -> list[TargetStates]:
        target, groups = self._target, list(self._groups(texts))
        passes = (
            states
            for group in groups
            for states in self._passes(_joined([texts[i] for i in group]), torch.cat([kept[i] for i in group]))
        )
        needed = sum(self._count_passes(sum(len(texts[i].token_ids) for i in group)) for group in groups)
        found: list[TargetStates] = []
        with target.inference():
            while target.must_run(len(found) < needed):
                if len(found) < needed:
                    found.append(next(passes))
                else:  # so that the other ranks get this one's shards
                    next(self._passes(Documents.from_lists([[0]], [[False]]), torch.tensor([True])))
        passes.close()
        if not texts:
            return []
        columns = (torch.cat(column).split([int(mask.sum()) for mask in kept]) for column in zip(*found, strict=True))
        return [TargetStates(*parts) for parts in zip(*columns, strict=True)]

    def _count_passes(self, tokens: int) -> int:
        """A target that keeps its own forward has no cache of ours, and divides the documents by itself."""
        return 1 if self._target.obstacle else -(-tokens // TOKENS_PER_PASS)

    def _groups(self, texts: Sequence[_Text]) -> Iterator[range]:
        """Runs of texts that fit one pass, and each longer text alone."""
        first, tokens = 0, 0
        for place, text in enumerate(texts):
            if tokens and self._count_passes(tokens + len(text.token_ids)) > 1:
                yield range(first, place)
                first, tokens = place, 0
            tokens += len(text.token_ids)
        if tokens:
            yield range(first, len(texts))

    def _passes(self, documents: Documents, kept: Tensor) -> Iterator[TargetStates]:
        target, layout, length = self._target, documents.causal_layout(), len(documents.token_ids)
        count = self._count_passes(length)
        cache = KVCache(slots=1, capacity=length) if count > 1 else None

        def of_chunk(hidden: Tensor) -> Tensor:
            logits = target.logits(hidden)
            return torch.stack([logits.argmax(-1).float(), logits.logsumexp(-1)], dim=-1)

        for index in torch.arange(length).tensor_split(count):
            span = slice(int(index[0]), int(index[-1]) + 1)
            own = layout if cache is None else cache.lay_out(layout[span], index, [0], [len(index)])
            features = target(documents.token_ids[span], own, kept[span].nonzero()[:, 0], layers=self._layers)
            scored = upload(documents.supervised[span][kept[span]].nonzero()[:, 0], features.device)
            summary = features.new_zeros(len(features), 2, dtype=torch.float32)
            summary[scored] = map_chunks(of_chunk, features[scored, -1], width=target.vocab_size)
            yield TargetStates(features, summary[:, 0].long(), summary[:, 1])


def _joined(texts: Sequence[_Text]) -> Documents:
    token_ids, supervised, lengths, shared = map(torch.cat, zip(*texts, strict=True))
    return Documents(token_ids, supervised, lengths, shared if shared.any() else None)


def _trunks_with_branches(documents: Documents) -> list[_Text]:
    shared = torch.zeros_like(documents.lengths) if documents.shared is None else documents.shared
    trunks = (shared == 0).nonzero()[1:, 0]
    by_token = (x.tensor_split(documents.starts[trunks]) for x in (documents.token_ids, documents.supervised))
    by_document = (x.tensor_split(trunks) for x in (documents.lengths, shared))
    return [_Text(*parts) for parts in zip(*by_token, *by_document, strict=True)]
