"""The examples of several shards, numbered through. Nothing is kept for each example, so any corpus opens at once."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from lit_dlm.data.batching.batch import Documents
from lit_dlm.data.token_cache.shards import Shard


class Examples:
    def __init__(self, shards: Sequence[tuple[Path, Shard]], counts: Sequence[int] | None = None) -> None:
        """Each shard comes with its folder. `counts` takes only so many leading examples of each."""
        self.shards = shards
        self._firsts = np.cumsum([0, *(counts or (shard.examples for _, shard in shards))])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def gather(self, examples: np.ndarray) -> tuple[Documents, list[int]]:
        """The documents of these examples, and the offsets that say which belong to each."""
        shard_of = np.searchsorted(self._firsts, examples, side="right") - 1
        places = (examples - self._firsts[shard_of]).tolist()
        # Neighbours are read together.
        edges = (np.flatnonzero((np.diff(examples) != 1) | (np.diff(shard_of) != 0)) + 1).tolist()
        runs = []
        for first, stop in zip([0, *edges], [*edges, len(examples)], strict=True):
            folder, shard = self.shards[shard_of[first]]
            runs.append(shard.read(folder, places[first], places[stop - 1] + 1))
        token_ids, supervised, lengths, counts = map(np.concatenate, zip(*runs, strict=True))
        documents = Documents(*map(torch.from_numpy, (token_ids.astype(np.int64), supervised, lengths)))
        return documents, [0, *counts.cumsum().tolist()]

    def digest(self) -> bytes:
        return bytes.fromhex("".join(shard.digest for _, shard in self.shards))
