"""The history-free drafter."""

import logging
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from lit_dlm.data.batching.batch import Batch, Documents
from lit_dlm.data.module import DataModule
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.stepping.lasting import NextTokenStepper
from lit_dlm.engine.stepping.stepper import Stepper
from lit_dlm.errors import UserError, require
from lit_dlm.evaluation.metrics import Fraction
from lit_dlm.methods.dlite.building import (
    build_network,
    choose_mask_token,
    choose_taps,
    draft_vocabulary_size,
    drafter_window,
    reading_of,
)
from lit_dlm.methods.dlite.costs import DrafterCosts
from lit_dlm.methods.dlite.decoding.chains import DraftStepper
from lit_dlm.methods.dlite.decoding.sampler import DraftSampler
from lit_dlm.methods.dlite.decoding.trees import TreeStepper
from lit_dlm.methods.dlite.heads import Head, SequentialHead
from lit_dlm.methods.dlite.layer_config import LayerConfig
from lit_dlm.methods.dlite.layers import DraftLayer
from lit_dlm.methods.dlite.layouts.configs import DLITE, SPECULATORS, Z_LAB
from lit_dlm.methods.dlite.layouts.exports import drafter_export
from lit_dlm.methods.dlite.layouts.weights import check_target, from_foreign, is_close, is_foreign
from lit_dlm.methods.dlite.network import HISTORY_PARTS, Composition, DraftNetwork, History, TargetLayers
from lit_dlm.methods.dlite.objectives import OUTSIDE, Predictions
from lit_dlm.methods.dlite.recipes import Distillation, Milestones, Recipe, Stage
from lit_dlm.methods.dlite.rounds import Examples, Rounds, Totals, draw_rounds, possible_anchors
from lit_dlm.methods.dlite.target_states import TargetReader, TargetStates
from lit_dlm.methods.exporting import Export
from lit_dlm.methods.frozen import AroundFrozenModel
from lit_dlm.seeds import seeded_generator
from lit_dlm.storage.sources import ModelName
from lit_dlm.training.distributed.sharding import ShardPlan, is_sharded
from lit_dlm.training.lightning_internals import has_trainer
from lit_dlm.training.optimizer import AdamW, Optimizer

log = logging.getLogger(__name__)

NEWER_SETTINGS = (
    "target_layers",
    "normalise_inputs",
    "mask_token_id",
    "anchor_position",
    "anchor_predicts",
    "layer_config",
    "position_weights",
)
HISTORY_WEIGHTS = tuple(f"drafter.{part}" for part in HISTORY_PARTS)


class DLiteDrafter(AroundFrozenModel):
    """Drafts several tokens from a frozen target's hidden states. The target verifies them, so its output stays."""

    vocabulary: Tensor  # [V′] the target's ids of the tokens that can be drafted
    handed_over_at: Tensor  # and the next: the `Milestones`, as a checkpoint stores them
    teacher_is_done: Tensor
    costs = DrafterCosts
    reads_branches = True
    free_settings = (*AroundFrozenModel.free_settings, "feature_cache_gb")
    changeable = (*AroundFrozenModel.changeable, "history", "anchors", "recipe.loss")
    saved_if_changed = (*AroundFrozenModel.saved_if_changed, *NEWER_SETTINGS)
    export_layouts: ClassVar = {"z-lab": "_as_z_lab", "speculators": "_as_speculators", "dlite": "_as_dlite"}

    def __init__(
        self,
        target: ModelName,
        *,
        draft_length: int = 7,
        feature_count: int = 12,
        target_layers: TargetLayers = "even",
        composition: Composition = "sequence",
        history: History = 0,
        layers: int = 5,
        width: int | None = None,
        layer_config: LayerConfig | None = None,
        normalise_inputs: bool = True,
        mask_token_id: int | Literal["auto"] | None = None,
        anchor_position: int = 1,
        anchor_predicts: bool = False,
        head: Head = SequentialHead(),
        vocabulary_size: int | None = None,
        recipe: Recipe = Distillation(),
        position_weights: Literal["decay", "dpace"] = "decay",
        anchors: int = 512,
        feature_cache_gb: float = 0.0,
        optimizer: Optimizer = AdamW(learning_rate=4e-4, min_lr_ratio=0.0, warmup_ratio=0.04, weight_decay=0.0),
        sampler: Sampler = DraftSampler(),
        **kwargs: Any,
    ) -> None:
        """
        Args:
            target: The model to speed up.
            draft_length: K.
            feature_count: C, how many of the target's layers are read.
            target_layers: Which: `even` from the first to the last; `dlite`, the first, the last and evenly between
                their neighbours; `dflash`, evenly from 1 to L − 3; or a list from 0, in place of `feature_count`.
                They are the slots', or with composition none the history's.
            composition: Each layer is a slot (`sequence`), all share one (`feature`), or there are `none`.
            history: W, the positions before the anchor that the drafter also sees, or `all`. DLite has none.
            layers: Of the drafter.
            width: By default the target's. Another width adds projections.
            layer_config: The layers' other sizes, their RoPE and their windows.
            normalise_inputs: Scale the anchor's embedding, and the target's states before a projection, to unit size.
            mask_token_id: This token's frozen embedding stands in for the learned placeholders. `auto` is a spare one.
            anchor_position: How far the anchor lies after the slots: 1, or 0 as in DLite's first release.
            anchor_predicts: The anchor's own output drafts the first token, as in DSpark.
            head: SequentialHead, RefiningHead, ParallelHead or MarkovHead.
            vocabulary_size: Draft only this many of the training data's most frequent tokens.
            recipe: Distillation or SingleStage.
            position_weights: Of a round's labels: `decay` is exp(−(i − 1)/4), and `dpace` weighs each by what it adds
                to the expected length of the accepted draft.
            anchors: The most rounds to train on in a document.
            feature_cache_gb: Memory in which to keep the target's states, so that later epochs need not run it.
            optimizer: Its schedule starts again when the drafter takes over from a teacher.
            sampler: DraftSampler, or a plain Sampler for the target alone.
        """
        counts = {"draft_length": draft_length, "feature_count": feature_count, "layers": layers}
        for name, count in {**counts, "width": width, "vocabulary_size": vocabulary_size}.items():
            require(count is None or count >= 1, f"{name} must be at least 1, not {count}.")
        self.check_settings(history=history, composition=composition, anchors=anchors)
        super().__init__(target, optimizer=optimizer, **kwargs)
        if is_foreign(self.stored_weights):
            check_target(str(self.backbone_name), self.stored_weights, self.backbone)
        if self.backbone.obstacle:  # No mask holds back a recurrent state.
            self.reads_branches = False
        self.draft_length = draft_length
        self.feature_count = feature_count
        self.target_layers = target_layers
        self.composition: Composition = composition
        self.history = history
        self.layers = layers
        self.width = width
        self.layer_config = layer_config
        self.normalise_inputs = normalise_inputs
        rows = self.backbone.vocab_size
        if mask_token_id == "auto":
            self.mask_token_id = self.saved_settings.get("mask_token_id", choose_mask_token(self.tokenizer, rows))
        else:
            self.mask_token_id = mask_token_id
        require(
            self.mask_token_id is None or self.mask_token_id in range(rows),
            f"mask_token_id must be auto, or from 0 to {rows - 1}, not {mask_token_id}.",
        )
        self.anchor_position = anchor_position
        self.anchor_predicts = anchor_predicts
        self.head = head
        self.vocabulary_size = vocabulary_size
        self.recipe = recipe
        require(position_weights in ("decay", "dpace"), f"position_weights is decay or dpace, not {position_weights}.")
        self.position_weights = position_weights
        self.anchors = anchors
        self.feature_cache_gb = feature_cache_gb
        self.sampler = sampler
        config = self.backbone.transformer.config
        self._reader = TargetReader(self.backbone, choose_taps(self, config), feature_cache_gb * 1e9)
        self.register_buffer("vocabulary", torch.arange(draft_vocabulary_size(self, config)))
        self.register_buffer("handed_over_at", torch.tensor(-1))
        self.register_buffer("teacher_is_done", torch.tensor(False))
        self._known_milestones: Milestones | None = Milestones()
        self.drafter = self._network(drafter_window(self, config))
        self.teacher: DraftNetwork | None = None
        self._stored_history: dict[str, Tensor] = {}
        #: Whether it came with a mask embedding that is not the target's row.
        self.has_own_mask = False
        if self.backbone_name is not None:
            self._start_from(self.backbone_name)
        self._stepper(sampler)  # so that a sampler which does not fit is refused before training

    def _start_from(self, saved: str) -> None:
        if is_foreign(self.stored_weights):
            mask = self.saved_settings["mask_token_id"]
            self.stored_weights = from_foreign(saved, self.stored_weights, self.drafter, self.backbone, mask)
        config, mask_name = self.backbone.transformer.config, "drafter.mask_embedding"
        before, now = (reading_of(settings, config) for settings in (self.saved_settings, self.settings()["init_args"]))
        changes = [f"{name} {before[name]}, not {now[name]}" for name in now if before[name] != now[name]]
        if changes:
            log.warning(f"{saved} was trained with {'; '.join(changes)}. It will draft badly until it has relearnt.")
        if (row := self.drafter.mask_embedding) is not None and mask_name in self.stored_weights:
            is_same_token = before["mask_token_id"] == now["mask_token_id"]
            self.has_own_mask = is_same_token and not is_close(self.stored_weights[mask_name], row)
            if not self.has_own_mask:
                self.stored_weights[mask_name] = row
        # Without a window these are not loaded, but an ablation may yet open one.
        self._stored_history = {
            name.removeprefix("drafter."): weight
            for name, weight in self.stored_weights.items()
            if name.startswith(HISTORY_WEIGHTS) and not self.history
        }
        self.restore_own_weights()

    @staticmethod
    def check_settings(*, history: History, composition: Composition, anchors: int, **_: Any) -> None:  # type: ignore[override]
        require(anchors >= 1, f"anchors must be at least 1, not {anchors}.")
        require(history == "all" or int(history) >= 0, f"history must be 0 or more, or all, not {history}.")
        require(
            composition != "none" or history, "With composition none and no history, the drafter would see nothing."
        )

    @property
    def unsaved(self) -> tuple[str, ...]:  # type: ignore[override]
        """A drafter whose window has shrunk to 0 is saved as one that never had any."""
        return ("teacher", "handed_over_at", *(() if self.history else HISTORY_WEIGHTS))

    def change(self, name: str, value: Any) -> None:
        super().change(name, value)
        if name != "history":
            return
        require(
            value or not getattr(self.sampler, "history", None),
            "A drafter that is saved with history 0 could not decode with its sampler.history: leave that out.",
        )
        if value and not self.drafter.history_weights():
            self._add_history()
        self.drafter.window = drafter_window(self, self.backbone.transformer.config)

    def _add_history(self) -> None:
        """The other weights, and the random stream, stay those of the run without history."""
        require(
            not has_trainer(self) or not self.trainer.optimizers,
            "A drafter cannot get its first window of history once the optimiser has been built.",
        )
        config, drafter = self.backbone.transformer.config, self.drafter
        drafter.taps = choose_taps(self, config)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seeded_generator(torch.initial_seed(), "history").initial_seed())
            drafter.add_history(config.hidden_size)
        drafter.load_state_dict(self._stored_history, strict=False)
        drafter.to(drafter.norm.weight.device)
        self._reader = TargetReader(self.backbone, drafter.taps, self.feature_cache_gb * 1e9)

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.global_step == 0 and self._milestones().handed_over_at >= 0:
            # A new run begins with the first stage again. One that resumes gets these back from its checkpoint.
            self.teacher = None
            self._record(Milestones())
        super().setup(stage)

    def prepare_for(self, data: DataModule) -> None:
        counts, anchors = torch.zeros(self.backbone.vocab_size, dtype=torch.int64), 0
        for documents in data.train_documents():
            counts += documents.count_supervised(len(counts))
            anchors += len(possible_anchors(documents))
        require(anchors, "data.train has nothing to draft: no answer in it has two tokens or more.")
        is_new = self.backbone_name is None and not self.has_trained
        if is_new:
            self.vocabulary.copy_(counts.argsort(descending=True, stable=True)[: len(self.vocabulary)].sort().values)
        if isinstance(self.recipe, Distillation) and self.teacher is None:
            self.teacher = self._network(self.recipe.teacher_window)
            if not is_new:
                # The teacher will hand its weights back, so it must not start below the drafter.
                self.teacher.load_state_dict(self.drafter.state_dict(), strict=False)

    @property
    def stage(self) -> Stage:
        if self.steps_done < self._handover():
            return "teacher"
        return "stable" if self._milestones().teacher_is_done else self.recipe.stage(*self.schedule_position())

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Each term is a mean over the step's labels, weighted by exp(−(i − 1)/4). D-PACE's loss is one over rounds."""
        rounds, totals = self._rounds(batch)
        networks = self.drafter, None if self.stage == "stable" else self.teacher
        sums = self.launch(self._sums, *self._read(batch, rounds, *networks), self.stage)
        loss = sums[0] / (totals.rounds if self.position_weights == "dpace" else totals.weight)
        if has_trainer(self) and self.trainer.world_size > 1 and not is_sharded(self):
            # DDP waits for a gradient of every weight, whichever stage it belongs to.
            loss = loss + 0 * sum(parameter.sum() for parameter in self._idle())
        return {"loss": loss, "outside_vocabulary": sums[1] / totals.weight}

    def _sums(self, examples: Examples, states: TargetStates, stage: Stage) -> tuple[Tensor, Tensor]:
        """The weighted sums of the stage's loss, and of the labels outside the draft vocabulary."""
        ours = self._predict(self.teacher if stage == "teacher" else self.drafter, examples, states)
        with torch.no_grad():
            teacher = self._predict(self.teacher, examples, states) if stage == "warm_up" else None
        total = ours.total(self.recipe.loss_of(stage), dpace=self.position_weights == "dpace", teacher=teacher)
        return total, (examples.weights * (ours.labels == OUTSIDE)).sum()

    def measures(self, batch: Batch) -> dict[str, Fraction]:
        """Of the teacher until it has handed over."""
        network = self.drafter if self.teacher is None or self._milestones().handed_over_at >= 0 else self.teacher
        return self.launch(self._measures, network, *self._read(batch, self._rounds(batch)[0], network))

    def _measures(self, network: DraftNetwork, examples: Examples, states: TargetStates) -> dict[str, Fraction]:
        ours, weights = self._predict(network, examples, states), examples.weights
        l1 = ours.l1_to_target()
        confidence = {"confidence_bce": ((weights * ours.confidence_loss(l1)).sum(), weights.sum())}
        return {
            **({} if network.head.confidence is None else confidence),
            "tau_at_random_anchors": ((1 + ours.accepted()).sum(), len(examples.anchors)),
            "ce": ((weights * ours.cross_entropy()).sum(), weights.sum()),
            "l1": ((weights * l1).sum(), weights.sum()),
            "outside_vocabulary": ((ours.labels == OUTSIDE).sum(), len(ours.labels)),
        }

    def as_export(self) -> Export:
        return self._as_z_lab() if self.composition == "none" else self._as_dlite()

    def decoding_obstacle(self) -> str | None:
        obstacle = super().decoding_obstacle()
        if self.backbone.obstacle and any(Z_LAB.obstacles(self).values()):
            return f"{obstacle} Those run only DFlash and DSpark: train with {Z_LAB.example(self)} as a second config."
        return obstacle

    def _as_z_lab(self) -> Export:
        return drafter_export(self, Z_LAB)

    def _as_speculators(self) -> Export:
        return drafter_export(self, SPECULATORS)

    def _as_dlite(self) -> Export:
        return drafter_export(self, DLITE)

    def stepper(self, sampler: Sampler) -> Stepper:
        self.check_decodes()
        return self._stepper(sampler)

    def _stepper(self, sampler: Sampler) -> Stepper:
        if type(sampler) is Sampler:
            return NextTokenStepper(self.backbone, sampler)
        if not isinstance(sampler, DraftSampler):
            raise UserError(f"A drafter cannot decode with a {type(sampler).__name__}: use DraftSampler.")
        frozen_head = self._frozen_head() if self.drafter.head.logit_inputs[1] else torch.empty(0)
        kind = TreeStepper if sampler.tree or sampler.min_confidence else DraftStepper
        return kind(self.backbone, sampler, self.drafter, self.vocabulary, frozen_head)

    def shard_plan(self) -> ShardPlan:
        """By default the target stays whole: it has no gradients, so gathering it would only cost time."""
        layers = [module for module in self.modules() if isinstance(module, DraftLayer)]
        if self.shard_target:
            return ShardPlan([*super().shard_plan().layers, *layers])
        return ShardPlan(layers, whole=[self.backbone])

    # The stages

    def schedule_position(self) -> tuple[int, int]:
        step, steps, handover = self.steps_done, self._steps(), self._handover()
        return (step, handover) if step < handover else (step - handover, steps - handover)

    def _steps(self) -> int:
        return self.trainer.max_steps if has_trainer(self) else 0

    def _handover(self) -> int:
        step = self._milestones().handed_over_at
        return step if step >= 0 else self.recipe.handover(self._steps())

    def _milestones(self) -> Milestones:
        """The buffers' values. Reading them at every step would make the host wait for a GPU."""
        if self._known_milestones is None:
            self._known_milestones = Milestones(int(self.handed_over_at), bool(self.teacher_is_done))
        return self._known_milestones

    def _record(self, milestones: Milestones) -> None:
        self._known_milestones = milestones
        self.handed_over_at.fill_(milestones.handed_over_at)
        self.teacher_is_done.fill_(milestones.teacher_is_done)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._known_milestones = None
        super()._load_from_state_dict(*args)

    def on_train_batch_start(self, *_: Any) -> None:
        if self.teacher is None or self.stage == "teacher":
            return
        assert isinstance(self.recipe, Distillation)
        if self._milestones().handed_over_at < 0:
            taught = self.teacher.state_dict()
            wanted = [
                name for name in self.drafter.state_dict() if self.recipe.start_from_teacher or name.startswith("head.")
            ]
            self.drafter.load_state_dict({name: taught[name] for name in wanted}, strict=False)
            self._record(self._milestones()._replace(handed_over_at=self.global_step))
        self._record(self._milestones()._replace(teacher_is_done=self.stage == "stable"))
        for parameter in self.teacher.parameters():
            self.trainer.optimizers[0].state.pop(parameter, None)
            # DDP's buckets are fixed, and so are FSDP's shards, so there the weights have to stay.
            if self.stage == "stable" and self.trainer.world_size == 1 and not is_sharded(self):
                parameter.data, parameter.grad = parameter.new_empty(0), None

    def on_train_end(self) -> None:
        if self.teacher is not None and self._milestones().handed_over_at < 0:
            log.warning(
                "Only the teacher has trained so far, and the saved drafter has not. Resume the run to finish it."
            )

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        for parameter in self._idle():
            parameter.grad = None

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        for name, parameter in self.named_parameters():
            if checkpoint["state_dict"].get(name, parameter).numel() == 0:
                checkpoint["state_dict"][name] = parameter.detach()  # the teacher, which had been freed

    def _idle(self) -> list[Tensor]:
        """The weights that this stage does not train."""
        unused: list[Tensor] = [] if self.history else [*self.drafter.history_weights()]
        if self.teacher is None:
            return unused
        if self.stage == "teacher":
            return list(self.drafter.parameters())
        frozen = self.drafter.head.parameters() if self.stage == "warm_up" else ()
        return [*self.teacher.parameters(), *frozen, *unused]

    # The parts

    def _network(self, window: int) -> DraftNetwork:
        network = build_network(self, self.backbone.transformer.config, window)
        if network.mask_embedding is not None:
            network.mask_embedding.copy_(self.backbone.token_embeddings[self.mask_token_id])
        if not self.normalise_inputs:
            network.embedding_scale = self.backbone.embedding_scale
        return network

    def _frozen_head(self) -> Tensor:
        weight = self.backbone.transformer.get_output_embeddings().weight
        return weight if len(self.vocabulary) == len(weight) else weight[self.vocabulary]

    def _rounds(self, batch: Batch) -> tuple[Rounds, Totals]:
        """This share's rounds, as they lie in `batch.local`, and the whole step's totals."""
        anchors, weights = draw_rounds(batch.whole, self.draft_length, self.anchors, batch.generator("anchors"))
        mine = batch.owns(batch.whole.document_index[anchors])
        skipped = int(batch.whole.lengths[: batch.share.start].sum())
        return Rounds(anchors[mine] - skipped, weights[mine]), Totals(
            max(1.0, float(weights.sum())), max(1, len(anchors))
        )

    def _read(self, batch: Batch, rounds: Rounds, *networks: DraftNetwork | None) -> tuple[Examples, TargetStates]:
        """The rounds, and the target's states of only the tokens that these networks read."""
        # A share with no documents still runs the drafter, on no rounds, so that it takes part in the reduction.
        documents = batch.local if len(batch.share) else Documents.from_lists([[0]], [[False]])
        window = max(network.window for network in networks if network is not None)
        wanted, examples = Examples.of(documents, rounds, window).thinned(window)
        return examples, self._reader(documents, wanted)

    def _predict(self, network: DraftNetwork | None, examples: Examples, states: TargetStates) -> Predictions:
        assert network is not None
        return Predictions(network, self.backbone, examples, states, self.vocabulary, self._frozen_head())
