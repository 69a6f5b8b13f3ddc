"""What the reader of another program's layout gives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

#: The `refers_to` of a model that needs a backbone, and has no fingerprint of it.
ANY_BACKBONE = "any"


@dataclass(frozen=True)
class ForeignModel(ABC):
    name: str
    location: str  # its folder or Hub repository
    stated: Mapping[str, Any]  # its config.json

    refers_to: ClassVar[str | None] = None

    @classmethod
    @abstractmethod
    def matches(cls, stated: Mapping[str, Any]) -> bool: ...

    @abstractmethod
    def method(self) -> dict[str, Any]:
        """As `lit_dlm.json` would give it."""

    @abstractmethod
    def config(self) -> PreTrainedConfig:
        """Of a stock family. What is saved from it must not claim the foreign layout, or point to its code."""

    @abstractmethod
    def transformer(self, config_overrides: Mapping[str, Any]) -> PreTrainedModel: ...

    def method_weights(self) -> dict[str, Tensor]:
        """The weights outside the backbone, under the method's names."""
        return {}
