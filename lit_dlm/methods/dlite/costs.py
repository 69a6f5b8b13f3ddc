"""What training a drafter costs, stage by stage."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.plain import separate_layers
from lit_dlm.costs.method import Costs
from lit_dlm.costs.work import Weights, Work
from lit_dlm.data.batching.batch import Documents
from lit_dlm.errors import require
from lit_dlm.methods.dlite.building import build_network, draft_vocabulary_size, drafter_window, layer_sizes
from lit_dlm.methods.dlite.network import DraftNetwork
from lit_dlm.methods.dlite.recipes import MIXTURES, Distillation
from lit_dlm.methods.dlite.rounds import Examples, draw_rounds
from lit_dlm.methods.dlite.target_states import TOKENS_PER_PASS


class Load(NamedTuple):
    history: int  # the tokens in the rounds' windows
    positions: torch.Tensor  # [A] of the anchors
    labels: int


class DrafterCosts(Costs):
    """The target runs on every document: a feature cache is not counted."""

    counts = ("draft_length", "feature_count", "layers", "anchors", "width", "vocabulary_size")
    freezes_backbone = True

    def resolve(self, stored: Mapping[str, Any]) -> None:
        own, target = self.settings, self.backbone.config
        require(own.lora is None, "The target is frozen, so lora does not apply.")
        self._vocab_size = draft_vocabulary_size(own, target)
        windows = {"drafter": drafter_window(own, target)}
        if isinstance(own.recipe, Distillation):
            windows["teacher"] = own.recipe.teacher_window
        with torch.device("meta"):
            self._networks = {name: build_network(own, target, window) for name, window in windows.items()}
            self._target = AutoModelForCausalLM.from_config(copy.deepcopy(target), attn_implementation="eager")

    def stages(self) -> dict[str, float]:
        recipe = self.settings.recipe
        if not isinstance(recipe, Distillation):
            return {recipe.stage(0, 1): 1.0}
        shares = {"teacher": recipe.teacher, "warm_up": recipe.warm_up, "stable": recipe.stable}
        return {stage: share / sum(shares.values()) for stage, share in shares.items() if share}

    def weights(self) -> list[Weights]:
        parts = self._target_weights()
        for name, network in self._networks.items():
            # They train in turn, and the teacher is the larger.
            role: Literal["idle", "trained"] = (
                "idle" if name == "drafter" and "teacher" in self._networks else "trained"
            )
            layers, is_cast = _parameters(network.layers), role == "trained"
            rest, matrices = _parameters(network) - layers, _matrices(network) - _matrices(network.layers)
            parts.append(Weights(layers, role, "layers", len(network.layers), cast=layers * is_cast))
            parts.append(Weights(rest, role, cast=matrices * is_cast))
        return parts

    def _target_weights(self) -> list[Weights]:
        size, total = self.backbone_bytes, self.backbone.parameters
        if not self.settings.shard_target:
            return [Weights(total, "frozen", "whole", bytes_each=size)]
        layers = nn.ModuleList(separate_layers(self._target))
        return [
            Weights(_parameters(layers), "frozen", "layers", len(layers) or 1, size),
            Weights(total - _parameters(layers), "frozen", bytes_each=size),
        ]

    def work(self, documents: Documents, stage: str) -> Work:
        own = self.settings
        rounds = draw_rounds(documents, own.draft_length, own.anchors, torch.Generator().manual_seed(0))
        network = self._networks["teacher" if stage == "teacher" else "drafter"]
        window = max(x.window for name, x in self._networks.items() if name == "drafter" or stage != "stable")
        (in_rounds, in_windows), _ = Examples.of(documents, rounds, window).thinned(window)
        load = Load(int(in_windows.sum()), documents.positions[rounds.anchors], int(rounds.weights.count_nonzero()))
        states = int(in_rounds.sum()) * len(network.taps.layers) + load.history * len(network.taps.history)
        features = states * self.backbone.width * self.backbone_bytes
        work = (
            self._reading(documents, int((in_rounds | in_windows).sum()))
            + self._attention_scores(documents)
            + self.head(int(documents.supervised[in_rounds].sum()), gradient=False)
            + Work(saved_bytes=features, passing_bytes=features)
            + self._drafting(network, load, gradient=True)
        )
        own_inputs, frozen_inputs = network.head.logit_inputs
        stage = own.recipe.loss_of(stage)
        tensors, has_l1 = 3 if stage == "ce" else 5, stage in MIXTURES or network.head.confidence is not None
        loss = self.logits(load.labels, own_inputs, tensors=tensors, vocab_size=self._vocab_size)
        loss += self.logits(load.labels, frozen_inputs, trained=False, vocab_size=self._vocab_size)
        if stage == "warm_up":
            taught = self.teacher_logits(load.labels, own_inputs + frozen_inputs, vocab_size=self._vocab_size)
            return work + loss + taught + self._drafting(self._networks["teacher"], load, gradient=False)
        if has_l1 or stage == "kl":
            work += self.teacher_logits(load.labels, self.backbone.width, vocab_size=self._vocab_size)
        return work + loss

    def _reading(self, documents: Documents, kept: int) -> Work:
        """The target's passes. A document that takes several has its keys and values in a cache."""
        tokens, longest, model = len(documents.token_ids), int(documents.lengths.max()), self.backbone
        flops = self.backbone_pass(tokens, kept, self.causal_pairs(documents), gradient=False).flops
        passing = self.backbone_pass(min(tokens, TOKENS_PER_PASS), 0, 0, gradient=False).passing_bytes
        cache = 2 * longest * model.depth * model.layer.keys * self.compute_bytes * (longest > TOKENS_PER_PASS)
        return Work(flops, passing_bytes=passing + cache)

    def _attention_scores(self, documents: Documents) -> Work:
        """With sinks or a cap, the target's own attention holds a layer's scores, in three forms at once."""
        config, length = self._target.config, int(documents.lengths.max())
        has_sinks = any(name.endswith("sinks") for name, _ in self._target.named_parameters())
        if not (has_sinks or getattr(config, "attn_logit_softcapping", None)):
            return Work()
        rows = min(len(documents.lengths), max(1, Backbone.own_pass_tokens // length))
        return Work(passing_bytes=rows * config.num_attention_heads * length**2 * (2 * self.compute_bytes + 4))

    def _drafting(self, network: DraftNetwork, load: Load, *, gradient: bool) -> Work:
        """The network, and its head up to the logits."""
        sizes, depth = layer_sizes(self.settings, self.backbone.config), len(network.layers)
        layer = replace(
            self.backbone.layer,
            width=sizes.width,
            queries=sizes.heads * sizes.head_dim,
            keys=sizes.kv_heads * sizes.head_dim,
            intermediate=sizes.intermediate,
            normalises_heads=True,
        )
        anchors, length, target_width = len(load.positions), self.settings.draft_length, self.backbone.width
        queries, slots, past = (
            anchors * network.query_count,
            anchors * network.slot_count,
            load.history * bool(network.window),
        )
        start, end = network.visible_history(load.positions, network.window)
        history = int((end - start).sum()) * bool(network.window)
        pairs = network.query_count * (queries + slots + history)
        in_layers = queries * _matrices(network.layers) + depth * 2 * layer.keys * (layer.width * (slots + past))
        in_head = anchors * length * (_matrices(network.head) - network.head.logit_inputs[0] * self._vocab_size)
        from_layers = 0 if network.from_layers is None else network.from_layers.numel()
        tapped = past * len(network.taps.history)
        from_target = anchors * (from_layers + _matrices(network.from_token)) + tapped * target_width * layer.width
        inner = 2 * (in_layers + in_head + depth * 2 * layer.queries * pairs)

        compute = self.compute_bytes
        passing = queries * layer.passing_bytes(compute, 4)
        if not gradient:
            return Work(inner + 2 * from_target, passing_bytes=passing)
        # A slot or a position of history has only a key and a value in each layer.
        as_key = compute * (layer.width + 4 * layer.keys) + 8 * layer.keys
        saved = depth * (queries * layer.saved_bytes(compute, 4) + (slots + past) * as_key)
        # The inputs of the slots and of history, and the head's states.
        saved += (8 * anchors * len(network.taps.slots) + compute * tapped) * target_width
        saved += anchors * length * (8 * layer.width + 32 * network.head.rank)
        # The target's states need no gradient.
        return Work(3 * inner + 4 * from_target, saved_bytes=saved, passing_bytes=passing)


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _matrices(module: nn.Module) -> int:
    return sum(part.weight.numel() for part in module.modules() if isinstance(part, nn.Linear))
