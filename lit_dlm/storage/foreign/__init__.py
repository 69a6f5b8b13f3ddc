"""The layouts in which others release models."""

from collections.abc import Mapping
from typing import Any

from lit_dlm.storage.foreign.base import ForeignModel
from lit_dlm.storage.foreign.blocks import BlockModel
from lit_dlm.storage.foreign.drafters import Drafter
from lit_dlm.storage.foreign.sigma import SigmaModel

KINDS: tuple[type[ForeignModel], ...] = (BlockModel, Drafter, SigmaModel)


def recognise(name: str, location: str, stated: Mapping[str, Any]) -> ForeignModel | None:
    """From a folder's config.json."""
    return next((kind(name, location, stated) for kind in KINDS if kind.matches(stated)), None)
