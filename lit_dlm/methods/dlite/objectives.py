"""A network's predictions on a batch's rounds, and the losses on them."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_dlm.backbone.losses import map_chunks
from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.scaling.fused_loss import Loss, fused_loss
from lit_dlm.methods.dlite.history import history_in_batch
from lit_dlm.methods.dlite.network import DraftNetwork
from lit_dlm.methods.dlite.recipes import MIXTURES
from lit_dlm.methods.dlite.rounds import Examples
from lit_dlm.methods.dlite.target_states import TargetStates
from lit_dlm_kernels import vocabulary as on_logits

OUTSIDE = -100  # a label that the draft vocabulary lacks; torch's cross-entropy skips this one


class Predictions:
    """For the n labelled places of the rounds, with the true tokens fed to the head. Every loss is [n]."""

    def __init__(
        self,
        network: DraftNetwork,
        target: Backbone,
        examples: Examples,
        states: TargetStates,
        vocabulary: Tensor,
        frozen_head: Tensor,
    ) -> None:
        (token_ids, positions, anchors, before, cells, *_), device = examples, target.device
        inputs = states.features[anchors - 1], target.embed(token_ids[anchors])
        if network.window:
            attends = history_in_batch(network, states.history, examples.windows, target.attention_backend)
            hidden = network(*inputs, positions[anchors], attends)
        else:
            hidden = network(*inputs)
        self.features = network.head.forced(hidden, token_ids[before]).flatten(0, 1)[cells]
        self.logits = partial(network.head.logits, frozen=frozen_head)
        self.size, self._confidence = len(vocabulary), network.head.confidence
        self._examples, self._states, self._frozen_head = examples, states, frozen_head
        bias = target.transformer.get_output_embeddings().bias
        self._shape_logits, self._bias = target.shape_logits, None if bias is None else bias[vocabulary]
        self._products = partial(network.head.products, frozen=frozen_head)
        self._rows = before.flatten()[cells]
        place = torch.full((target.vocab_size,), OUTSIDE, device=device)
        place[vocabulary] = torch.arange(self.size, device=device)
        self.labels = place[states.best[self._rows]]

    def loss(self, name: str) -> Tensor:
        """`ce`, `kl` or a mixture against the target, and the loss of any confidence head."""
        return self._fused(partial(self._losses, name), None).terms

    def total(self, name: str, *, dpace: bool, teacher: "Predictions | None" = None) -> Tensor:
        """The weighted sum of `loss`, or of the KL from a `teacher`, for which the logits are made once."""

        def losses(logits: Tensor, rows: Tensor, confidence: Tensor) -> Tensor:
            if teacher is None:
                return self._losses(name, logits, rows, confidence)
            with torch.no_grad():
                taught = teacher.logits(teacher.features[rows])
            return on_logits.kl_divergence(logits, taught)

        if not dpace:
            return self._fused(losses, self._examples.weights).total
        # A weight depends on the rest of its round, so the rounds are filled up to K rows, and stay in one chunk.
        cells, (rounds, length) = self._examples.cells, self._examples.before.shape
        rows = cells.new_zeros(rounds * length).index_copy(0, cells, torch.arange(len(cells), device=cells.device))
        is_real = cells.new_zeros(rounds * length, dtype=torch.bool).index_fill(0, cells, True)

        def weighted(logits: Tensor, rows: Tensor, confidence: Tensor, is_real: Tensor) -> Tensor:
            with torch.no_grad():
                labels = self.labels[rows]
                chance = (-on_logits.cross_entropy(logits, labels)).exp() * (labels != OUTSIDE)
            weights = dpace_weights(chance.view(-1, length), is_real.view(-1, length))
            return weights.flatten() * losses(logits, rows, confidence)

        features = self.features[rows]
        arguments = rows, self._for_confidence(features), is_real
        return fused_loss(self._products(features), weighted, *arguments, weights=1.0, group=length).total

    def confidence_loss(self, l1: Tensor) -> Tensor:
        """Binary cross-entropy against the chance that a sampled draft is accepted, 1 − L1/2. 0 without such a head."""
        if self._confidence is None:
            return torch.zeros_like(l1)
        return _acceptance_loss(self._for_confidence(self.features), l1)

    def cross_entropy(self) -> Tensor:
        """On the target's argmax, and 0 where that is outside the draft vocabulary."""
        return self._fused(lambda logits, rows, _: on_logits.cross_entropy(logits, self.labels[rows]), None).terms

    def l1_to_target(self) -> Tensor:
        """With the target's mass outside the draft vocabulary added."""
        return self._fused(lambda logits, rows, _: self._against_target(logits, rows)[1], None).terms

    def _fused(self, losses: Callable[[Tensor, Tensor, Tensor], Tensor], weights: Tensor | None) -> Loss:
        rows = torch.arange(len(self.labels), device=self.labels.device), self._for_confidence(self.features)
        return fused_loss(self._products(self.features), losses, *rows, weights=weights)

    def _losses(self, name: str, logits: Tensor, rows: Tensor, confidence: Tensor) -> Tensor:
        """Of these `rows` of the n. The KL is from the target renormalised over the draft vocabulary."""
        if name in MIXTURES or self._confidence is not None:
            losses, l1 = self._against_target(logits, rows)
        elif name == "ce":
            losses = on_logits.cross_entropy(logits, self.labels[rows])
        if name in MIXTURES:
            losses = MIXTURES[name][0] * losses + MIXTURES[name][1] * l1
        elif name == "kl":
            losses = on_logits.kl_divergence(logits, self._target_logits(rows))
        return losses if self._confidence is None else losses + _acceptance_loss(confidence, l1)

    def _against_target(self, logits: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        normaliser = self._states.log_normaliser[self._rows[rows]]
        return on_logits.cross_entropy_and_l1(logits, self.labels[rows], self._target_logits(rows), normaliser)

    def _for_confidence(self, features: Tensor) -> Tensor:
        """[n] the confidence head's logits, or zeros."""
        if self._confidence is None:
            return features.new_zeros(len(features))
        return self._confidence(features[:, : self._confidence.in_features])[:, 0].float()

    def accepted(self) -> Tensor:
        """[A] how many of each round's greedy drafts would stand, if the text is the target's own."""
        best = map_chunks(lambda features: self.logits(features).argmax(-1), self.features, width=self.size)
        right = torch.zeros_like(self._examples.before)
        right.view(-1)[self._examples.cells] = (best == self.labels).long()
        return right.cumprod(-1).sum(-1)

    @torch.no_grad()
    def _target_logits(self, rows: Tensor) -> Tensor:
        """Scaled or capped as the target's are. The drafter's own never are, as in the engines."""
        logits = F.linear(self._states.features[self._rows[rows], -1], self._frozen_head, self._bias)
        return self._shape_logits(logits.float())


def dpace_weights(chance: Tensor, is_real: Tensor) -> Tensor:
    """w_j = Σ_{m ≥ j} Π_{i ≤ m} (q_i + 1) / 2, from the probabilities q [A, K] of the labels (arXiv 2605.18810)."""
    survival = ((chance + 1) / 2 * is_real).cumprod(-1)
    return survival.flip(-1).cumsum(-1).flip(-1)


def _acceptance_loss(logits: Tensor, l1: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, 1 - l1.detach() / 2, reduction="none")
