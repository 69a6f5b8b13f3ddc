"""A network's predictions on a batch's rounds, and the losses on them."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_dlm.backbone.losses import cross_entropy, kl_divergence, map_chunks
from lit_dlm.backbone.model import Backbone
from lit_dlm.methods.dlite.history import history_in_batch
from lit_dlm.methods.dlite.network import DraftNetwork
from lit_dlm.methods.dlite.recipes import MIXTURES
from lit_dlm.methods.dlite.rounds import Examples
from lit_dlm.methods.dlite.target_states import TargetStates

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
            attends = history_in_batch(network, states.features, examples, target.attention_backend)
            hidden = network(*inputs, positions[anchors], attends)
        else:
            hidden = network(*inputs)
        self.features = network.head.forced(hidden, token_ids[before]).flatten(0, 1)[cells]
        self.logits = partial(network.head.logits, frozen=frozen_head)
        self.size, self._confidence = len(vocabulary), network.head.confidence
        self._examples, self._states, self._frozen_head = examples, states, frozen_head
        bias = target.transformer.get_output_embeddings().bias
        self._shape_logits, self._bias = target.shape_logits, None if bias is None else bias[vocabulary]
        self._cross_entropy: Tensor | None = None
        self._rows = before.flatten()[cells]
        place = torch.full((target.vocab_size,), OUTSIDE, device=device)
        place[vocabulary] = torch.arange(self.size, device=device)
        self.labels = place[states.best[self._rows]]

    def loss(self, name: str) -> Tensor:
        """`ce`, `kl` or a mixture against the target, and the loss of any confidence head."""
        distance = self.l1_to_target() if name in MIXTURES or self._confidence is not None else None
        if distance is not None and name in MIXTURES:
            losses = MIXTURES[name][0] * self.cross_entropy() + MIXTURES[name][1] * distance
        else:
            losses = self.kl_from_target() if name == "kl" else self.cross_entropy()
        return losses if distance is None else losses + self.confidence_loss(distance)

    def confidence_loss(self, l1: Tensor) -> Tensor:
        """Binary cross-entropy against the chance that a sampled draft is accepted, 1 − L1/2. 0 without such a head."""
        if self._confidence is None:
            return torch.zeros_like(l1)
        logits = self._confidence(self.features[:, : self._confidence.in_features])[:, 0].float()
        return F.binary_cross_entropy_with_logits(logits, 1 - l1.detach() / 2, reduction="none")

    def cross_entropy(self) -> Tensor:
        """On the target's argmax, and 0 where that is outside the draft vocabulary."""
        if self._cross_entropy is None:
            self._cross_entropy = cross_entropy(self.logits, self.features, self.labels, vocab_size=self.size)
        return self._cross_entropy

    def dpace_weights(self) -> Tensor:
        """w_j = Σ_{m ≥ j} Π_{i ≤ m} (q_i + 1) / 2, where q_i is the probability of label i (arXiv 2605.18810)."""
        smoothed = ((-self.cross_entropy().detach()).exp() * (self.labels != OUTSIDE) + 1) / 2
        before, cells = self._examples.before, self._examples.cells
        survival = smoothed.new_zeros(before.numel()).index_copy(0, cells, smoothed).view_as(before).cumprod(-1)
        return survival.flip(-1).cumsum(-1).flip(-1).flatten()[cells]

    def l1_to_target(self) -> Tensor:
        """With the target's mass outside the draft vocabulary added."""
        hidden, normaliser = self._states.features[self._rows, -1], self._states.log_normaliser[self._rows]
        return l1_distance(self._target_logits, hidden, normaliser, self.logits, self.features, vocab_size=self.size)

    def kl_from_target(self) -> Tensor:
        """With the target renormalised over the draft vocabulary."""
        hidden = self._states.features[self._rows, -1]
        return kl_divergence(self._target_logits, hidden, self.logits, self.features, vocab_size=self.size)

    def kl_from(self, teacher: "Predictions") -> Tensor:
        return kl_divergence(teacher.logits, teacher.features, self.logits, self.features, vocab_size=self.size)

    def accepted(self) -> Tensor:
        """[A] how many of each round's greedy drafts would stand, if the text is the target's own."""
        best = map_chunks(lambda features: self.logits(features).argmax(-1), self.features, width=self.size)
        right = torch.zeros_like(self._examples.before)
        right.view(-1)[self._examples.cells] = (best == self.labels).long()
        return right.cumprod(-1).sum(-1)

    def _target_logits(self, hidden: Tensor) -> Tensor:
        """Scaled or capped as the target's are. The drafter's own never are, as in the engines."""
        return self._shape_logits(F.linear(hidden, self._frozen_head, self._bias).float())


def l1_distance(
    teacher_head: Callable[[Tensor], Tensor],
    teacher: Tensor,
    log_normaliser: Tensor,
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    *,
    vocab_size: int,
) -> Tensor:
    """‖p_teacher − p_student‖₁, as [N]. The teacher gets no gradient.

    The heads may cover only a part of the teacher's vocabulary, over all of which `log_normaliser` [N] is taken.
    """

    def of_chunk(teacher: Tensor, log_normaliser: Tensor, hidden: Tensor) -> Tensor:
        with torch.no_grad():
            target = (teacher_head(teacher).float() - log_normaliser[:, None]).exp()
        return (head(hidden).float().softmax(-1) - target).abs().sum(-1) + 1 - target.sum(-1)

    return map_chunks(of_chunk, teacher, log_normaliser, hidden, width=vocab_size)
