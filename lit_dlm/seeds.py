"""Random streams that depend on what they are for, and not on what was drawn before."""

import hashlib

import torch


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is the same on every machine for the same parts."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seeded_generator(*parts: int | str) -> torch.Generator:
    """A random generator that is the same for the same parts. It is on the host, so the device plays no part."""
    return torch.Generator().manual_seed(derive_seed(*parts))
