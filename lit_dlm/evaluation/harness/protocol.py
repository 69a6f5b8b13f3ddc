"""What the harness needs of a method, which lies in a layer above this one."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from lit_dlm.data.chat.codec import Codec
from lit_dlm.engine.engine import Engine
from lit_dlm.engine.sampler import Sampler


class Model(Protocol):
    @property
    def codec(self) -> Codec: ...

    @property
    def sampler(self) -> Sampler: ...

    @property
    def context_length(self) -> int: ...

    @property
    def decoding_seed(self) -> int: ...

    @property
    def log_likelihoods(self) -> Callable[..., Tensor]:
        """Its signature says which options `score` takes."""

    def score(
        self, contexts: Sequence[Sequence[int]], continuations: Sequence[Sequence[int]], **options: Any
    ) -> Tensor: ...

    def loop(self, sampler: Sampler, batch_size: int) -> Engine: ...
