"""The two things that a method declares: its weights, and the work of a pass."""

from dataclasses import dataclass
from typing import Literal

#: `idle` weights train in another stage than the one that needs the most memory.
Role = Literal["trained", "idle", "frozen"]
#: Under FSDP: gathered a layer at a time, gathered for the whole pass, or never divided.
Place = Literal["layers", "root", "whole"]


@dataclass(frozen=True)
class Weights:
    """Parameters that are stored and trained alike."""

    count: int
    role: Role
    place: Place = "root"
    layers: int = 1  # how many equal layers they lie in
    bytes_each: int = 4
    #: How many of them autocast copies into 16 bits for the length of a pass.
    cast: int = 0


@dataclass(frozen=True)
class Work:
    """Of one or more passes through a network, forward and backward. A product of m·n·k numbers is 2mnk FLOPs."""

    flops: float = 0  # what the result needs, which MFU counts
    repeated_flops: float = 0  # done again in the backward pass, to save memory
    fp32_flops: float = 0  # the part of both that stays in fp32 under any precision
    saved_bytes: float = 0  # held until the backward pass
    passing_bytes: float = 0  # held for a moment

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.flops + other.flops,
            self.repeated_flops + other.repeated_flops,
            self.fp32_flops + other.fp32_flops,
            self.saved_bytes + other.saved_bytes,
            max(self.passing_bytes, other.passing_bytes),
        )
