"""The settings that a Sigma takes over from another that it starts from."""

from collections.abc import Mapping
from typing import Any

#: The settings in which a released model may differ from the paper's, with the paper's values.
USUAL: dict[str, Any] = {
    "has_autoregressive_mode": True,
    "output_prior": True,
    "time_conditioning": True,
    "distilled_steps": 0,
}


def is_sigma(stored: Mapping[str, Any]) -> bool:
    return "latent_size" in stored


def given_or_stored(name: str, given: Any, stored: Mapping[str, Any]) -> Any:
    """One of `USUAL`."""
    return next(value for value in (given, stored.get(name), USUAL[name]) if value is not None)


def inherit(
    stored: Mapping[str, Any], block_size: int | None, latent_size: int | None, freeze_geometry: bool | None
) -> tuple[int, int, bool]:
    """The three settings, with each None filled in from the backbone's `stored` ones or the paper's."""
    earlier = stored if is_sigma(stored) else {"block_size": 32, "latent_size": 16}
    frozen = is_sigma(stored) if freeze_geometry is None else freeze_geometry
    return block_size or earlier["block_size"], latent_size or earlier["latent_size"], frozen
