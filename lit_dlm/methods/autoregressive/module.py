"""The autoregressive model."""

import logging
from typing import Any

from torch import Tensor

from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.scaling.fused_loss import Loss
from lit_dlm.data.batching.batch import Batch, Documents
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.stepping.lasting import NextTokenStepper
from lit_dlm.errors import require
from lit_dlm.evaluation.metrics import Fraction, perplexity
from lit_dlm.methods.base import Method
from lit_dlm.methods.exporting import Export, causal_export
from lit_dlm.methods.next_token import next_token_log_likelihoods
from lit_dlm.storage.sources import ModelName

log = logging.getLogger(__name__)


class Autoregressive(Method):
    """Next-token prediction, and the baseline of every comparison."""

    def __init__(self, backbone: ModelName, *, sampler: Sampler = Sampler(), **kwargs: Any) -> None:
        """
        Args:
            sampler: How to decode.
        """
        super().__init__(backbone, **kwargs)
        self.sampler = sampler
        if self.stored_settings.get("has_autoregressive_mode") is False:
            log.warning(f"{self.backbone_name} has no autoregressive head: its embeddings stand in, untrained as one.")

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self._next_token_loss(batch.local).total / max(1, len(batch.whole.next_token_targets))}

    def measures(self, batch: Batch) -> dict[str, Fraction]:
        total, terms = self._next_token_loss(batch.local)
        return {"loss": (total, len(terms))}

    def derived_measures(self, measures: dict[str, float]) -> dict[str, float]:
        return {"perplexity": perplexity(measures["loss"])}

    def stepper(self, sampler: Sampler) -> NextTokenStepper:
        require(
            type(sampler) is Sampler,
            f"An autoregressive model cannot decode with a {type(sampler).__name__}.",
        )
        return NextTokenStepper(self.backbone, sampler)

    def log_likelihoods(self, context: list[int], continuations: list[list[int]]) -> Tensor:  # type: ignore[override]
        return next_token_log_likelihoods(self.backbone, context, continuations)

    def as_export(self) -> Export:
        return causal_export(self.sampler, "An autoregressive language model.")

    def _next_token_loss(self, documents: Documents) -> Loss:
        targets = documents.next_token_targets
        return self.launch(self._loss, documents.token_ids, Layout.causal(documents.positions), targets)

    def _loss(self, token_ids: Tensor, layout: Layout, targets: Tensor) -> Loss:
        hidden = self.backbone(token_ids, layout, targets - 1)
        return self.backbone.weighted_cross_entropy(hidden, token_ids[targets], weights=1.0)
