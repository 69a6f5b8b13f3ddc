"""The examples of several shards, numbered through. Nothing is kept for each example, so any corpus opens at once."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

from lit_dlm.data.batching.batch import Documents
from lit_dlm.data.token_cache.branches import with_branches_as_documents
from lit_dlm.data.token_cache.shards import Shard


class Examples:
    def __init__(self, shards: Sequence[Shard], counts: Sequence[int] | None = None) -> None:
        """`counts` takes only so many leading examples of each."""
        self.shards = shards
        self._firsts = np.cumsum([0, *(counts or (shard.examples for shard in shards))])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def gather(self, examples: np.ndarray) -> tuple[Documents, list[int]]:
        """The documents of these examples, and the offsets that say which belong to each."""
        shard_of = np.searchsorted(self._firsts, examples, side="right") - 1
        places = (examples - self._firsts[shard_of]).tolist()
        # Neighbours are read together.
        edges = (np.flatnonzero((np.diff(examples) != 1) | (np.diff(shard_of) != 0)) + 1).tolist()
        spans = pairwise([0, *edges, len(examples)])
        runs = [self.shards[shard_of[first]].read(places[first], places[stop - 1] + 1) for first, stop in spans]
        token_ids, supervised, lengths, counts = map(np.concatenate, zip(*runs, strict=True))
        parts, offsets = [token_ids.astype(np.int64), supervised, lengths], np.r_[0, counts.cumsum()]
        if token_ids.min() < 0:
            *parts, offsets = with_branches_as_documents(parts[0], supervised, lengths, offsets)
        return Documents(*map(torch.from_numpy, parts)), offsets.tolist()

    def digest(self) -> bytes:
        return bytes.fromhex("".join(shard.digest for shard in self.shards))
