"""The settings that a Sigma takes over from another that it starts from."""

from collections.abc import Mapping
from typing import Any


def is_sigma(stored: Mapping[str, Any]) -> bool:
    return "latent_size" in stored


def inherit(
    stored: Mapping[str, Any], block_size: int | None, latent_size: int | None, freeze_geometry: bool | None
) -> tuple[int, int, bool]:
    """The three settings, with each None filled in from the backbone's `stored` ones or the paper's."""
    earlier = stored if is_sigma(stored) else {"block_size": 32, "latent_size": 16}
    frozen = is_sigma(stored) if freeze_geometry is None else freeze_geometry
    return block_size or earlier["block_size"], latent_size or earlier["latent_size"], frozen
