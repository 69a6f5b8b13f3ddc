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
from lit_dlm.methods.dlite.network import Taps, pick_layers
from lit_dlm.methods.dlite.rounds import Wanted

#: The target reads no more at once, so that a long document costs little more than its keys and values.
TOKENS_PER_PASS = 8192


class TargetStates(NamedTuple):
    features: Tensor  # [N, layers, H]; the last layer is after the final norm
    best: Tensor  # [N] the argmax for the next token, where this one is supervised
    log_normaliser: Tensor  # [N] of those logits
    history: Tensor  # [S, history's layers, H] of the tokens in windows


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

    def __init__(self, target: Backbone, taps: Taps, cache_bytes: float) -> None:
        self._target, self._taps, self._room = target, taps, cache_bytes
        self._cache: dict[tuple[bytes, ...], TargetStates] = {}

    def __call__(self, documents: Documents, wanted: Wanted | None = None) -> TargetStates:
        """Of the `wanted` tokens, by default all. The others' states are dropped after each pass."""
        texts = _trunks_with_branches(documents)
        wanted = wanted or Wanted(*torch.ones(2, len(documents.token_ids), dtype=torch.bool))
        keys, lengths = [text.key() for text in texts], [len(text.token_ids) for text in texts]
        masks = list(map(Wanted, wanted.in_rounds.split(lengths), wanted.in_windows.split(lengths)))
        new = [place for place, key in enumerate(keys) if key not in self._cache]
        remembered = self._choose_to_remember({keys[place]: texts[place] for place in new})
        # Later epochs have other anchors.
        kept = [_all_layers(lengths[place]) if keys[place] in remembered else masks[place] for place in new]
        found = dict(zip(new, self._read([texts[place] for place in new], kept, to_host=bool(remembered)), strict=True))
        parts = []
        for place, (key, mask) in enumerate(zip(keys, masks, strict=True)):
            if key in remembered:
                self._cache[key] = TargetStates(*(x.clone() for x in found[place]))
            parts.append(self._recall(key, mask) if key in self._cache else found[place])
        # Concatenating also takes the tensors out of inference mode.
        columns = zip(*parts, strict=True)
        return TargetStates(*(torch.cat([upload(x, self._target.device) for x in column]) for column in columns))

    def _recall(self, key: tuple[bytes, ...], wanted: Wanted) -> TargetStates:
        features, best, log_normaliser, _ = self._cache[key]
        history = features[wanted.in_windows.nonzero(), torch.tensor(self._taps.history, dtype=torch.int64)]
        return TargetStates(
            features[wanted.in_rounds], best[wanted.in_rounds], log_normaliser[wanted.in_rounds], history
        )

    def _choose_to_remember(self, texts: dict[tuple[bytes, ...], _Text]) -> set[tuple[bytes, ...]]:
        table, chosen = self._target.token_embeddings, set()
        bytes_per_token = len(self._taps.layers) * table.shape[1] * table.dtype.itemsize + 12
        for key, text in texts.items():
            if (size := len(text.token_ids) * bytes_per_token) <= self._room:
                self._room -= size
                chosen.add(key)
        return chosen

    def _read(self, texts: Sequence[_Text], kept: Sequence[Wanted], *, to_host: bool) -> list[TargetStates]:
        """`to_host` moves each pass's states there at once, so that whole documents never lie on the device."""
        target, groups = self._target, list(self._groups(texts))
        passes = (
            TargetStates(*(x.cpu() for x in states)) if to_host else states
            for group in groups
            for states in self._passes(
                _joined([texts[i] for i in group]), Wanted(*map(torch.cat, zip(*(kept[i] for i in group), strict=True)))
            )
        )
        needed = sum(self._count_passes(sum(len(texts[i].token_ids) for i in group)) for group in groups)
        found: list[TargetStates] = []
        with target.inference():
            while target.must_run(len(found) < needed):
                if len(found) < needed:
                    found.append(next(passes))
                else:  # so that the other ranks get this one's shards
                    next(self._passes(Documents.from_lists([[0]], [[False]]), _all_layers(1)))
        passes.close()
        if not texts:
            return []
        *by_round, history = map(torch.cat, zip(*found, strict=True))
        in_rounds, in_windows = ([int(mask.sum()) for mask in masks] for masks in zip(*kept, strict=True))
        return list(map(TargetStates, *(x.split(in_rounds) for x in by_round), history.split(in_windows)))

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

    def _passes(self, documents: Documents, kept: Wanted) -> Iterator[TargetStates]:
        target, layout, length = self._target, documents.causal_layout(), len(documents.token_ids)
        count = self._count_passes(length)
        cache = KVCache(slots=1, capacity=length) if count > 1 else None

        def of_chunk(hidden: Tensor) -> Tensor:
            logits = target.logits(hidden)
            return torch.stack([logits.argmax(-1).float(), logits.logsumexp(-1)], dim=-1)

        def indices(mask: Tensor) -> Tensor:
            return upload(mask.nonzero()[:, 0], target.device)

        for index in torch.arange(length).tensor_split(count):
            span = slice(int(index[0]), int(index[-1]) + 1)
            own = layout if cache is None else cache.lay_out(layout[span], index, [0], [len(index)])
            in_rounds, in_windows = kept.in_rounds[span], kept.in_windows[span]
            either = in_rounds | in_windows
            features = target(documents.token_ids[span], own, either.nonzero()[:, 0], layers=self._taps.layers)
            history = pick_layers(features, self._taps.history)[indices(in_windows[either])]
            features, scored = features[indices(in_rounds[either])], indices(documents.supervised[span][in_rounds])
            summary = features.new_zeros(len(features), 2, dtype=torch.float32)
            summary[scored] = map_chunks(of_chunk, features[scored, -1], width=target.vocab_size)
            yield TargetStates(features, summary[:, 0].long(), summary[:, 1], history)


def _all_layers(length: int) -> Wanted:
    return Wanted(torch.ones(length, dtype=torch.bool), torch.zeros(length, dtype=torch.bool))


def _joined(texts: Sequence[_Text]) -> Documents:
    token_ids, supervised, lengths, shared = map(torch.cat, zip(*texts, strict=True))
    return Documents(token_ids, supervised, lengths, shared if shared.any() else None)


def _trunks_with_branches(documents: Documents) -> list[_Text]:
    shared = torch.zeros_like(documents.lengths) if documents.shared is None else documents.shared
    trunks = (shared == 0).nonzero()[1:, 0]
    by_token = (x.tensor_split(documents.starts[trunks]) for x in (documents.token_ids, documents.supervised))
    by_document = (x.tensor_split(trunks) for x in (documents.lengths, shared))
    return [_Text(*parts) for parts in zip(*by_token, *by_document, strict=True)]
