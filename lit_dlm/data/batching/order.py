"""The order of a source's examples: a new permutation for each epoch, which can be asked for any place."""

import numpy as np
import torch

from lit_dlm.seeds import derive_seed, seeded_generator

# Up to here a permutation is drawn whole, which is exactly uniform and takes 8 MB at most.
LISTED_UP_TO = 1 << 20
_ROUNDS = 6


class Order:
    """An endless sequence of the numbers below `count`. It depends on `seed` alone."""

    def __init__(self, count: int, *seed: int | str) -> None:
        self._count, self._seed = count, seed
        self._latest = -1, np.empty(0, np.int64)  # an epoch and its order, as one value because threads share it

    def between(self, start: int, stop: int) -> np.ndarray:
        epochs, places = np.divmod(np.arange(start, stop), self._count)
        parts = [self._permuted(places[epochs == epoch], epoch) for epoch in np.unique(epochs).tolist()]
        return np.concatenate(parts) if parts else places

    def _permuted(self, places: np.ndarray, epoch: int) -> np.ndarray:
        if self._count > LISTED_UP_TO:
            return permute(places, self._count, [derive_seed(*self._seed, epoch, index) for index in range(_ROUNDS)])
        listed_epoch, listed = self._latest
        if epoch != listed_epoch:
            listed = torch.randperm(self._count, generator=seeded_generator(*self._seed, epoch)).numpy()
            self._latest = epoch, listed
        return listed[places]


def permute(places: np.ndarray, count: int, keys: list[int]) -> np.ndarray:
    """A bijection of range(count) that needs no table.

    A Feistel network permutes the numbers of 2h bits. Applying it until the result is below `count` walks along
    a cycle of that permutation, so no two places meet. It takes fewer than four passes on average.
    """
    half = np.uint64(((count - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    values, pending = places.astype(np.uint64), np.arange(len(places))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for key in keys:
            left, right = right, left ^ (_scramble(right + np.uint64(key)) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)


def _scramble(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: every bit of the result depends on every bit of x."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
