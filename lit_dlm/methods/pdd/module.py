"""The few-step student of a Sigma model."""

from typing import Any

import torch
from torch import Tensor

from lit_dlm.backbone.lora import LoRA
from lit_dlm.backbone.scaling.fused_loss import Product, fused_loss
from lit_dlm.backbone.scaling.matmuls import linear_in_fp32
from lit_dlm.data.batching.batch import Batch
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.stepping.lasting import NextTokenStepper
from lit_dlm.engine.stepping.stepper import Stepper
from lit_dlm.errors import UserError, require
from lit_dlm.evaluation.metrics import Fraction
from lit_dlm.methods.exporting import Export, causal_export
from lit_dlm.methods.pdd.costs import StudentCosts
from lit_dlm.methods.pdd.decoding import StudentSampler, StudentStepper
from lit_dlm.methods.pdd.heads import ResidualHeads, roll_out
from lit_dlm.methods.shared.noise import stratified_uniform
from lit_dlm.methods.sigma.continuous import ContinuousModel, normal_by_document
from lit_dlm.methods.sigma.denoiser import evidence
from lit_dlm.methods.sigma.schedule import alpha
from lit_dlm.methods.sigma.steering import guide
from lit_dlm.methods.sigma.streams import Hidden, Streams, Truth
from lit_dlm.storage.sources import ModelName
from lit_dlm_kernels import vocabulary

DISTILLED_SETTINGS = ("steps", "fine_steps", "guidance", "score_temperature", "head_size")
LOSS_WEIGHTS = ("trajectory_weight", "readout_weight", "ar_weight")


class PDDStudent(ContinuousModel):
    """Distils a Sigma model's guided fine-grid sampling into a few passes. `backbone` names the teacher."""

    costs = StudentCosts
    changeable = (*ContinuousModel.changeable, "block_size", "nodes", *LOSS_WEIGHTS)

    def __init__(
        self,
        backbone: ModelName,
        *,
        steps: int = 4,
        guidance: float = 4.0,
        score_temperature: float = 0.4,
        fine_steps: int = 32,
        nodes: int = 8,
        head_size: int = 256,
        trajectory_weight: float = 5.0,
        readout_weight: float = 0.1,
        ar_weight: float = 0.3,
        head_learning_rate: float = 1e-3,
        lora: LoRA | None = LoRA(rank=128),
        block_size: int | None = None,
        sampler: Sampler = StudentSampler(),
        **kwargs: Any,
    ) -> None:
        """
        Args:
            steps: M, the passes over a block before its readout.
            guidance: The teacher's w, which the student learns and does not apply again.
            score_temperature: τ, applied at each fine node.
            fine_steps: G, the intervals of the fine grid. Each has a head.
            nodes: P, the most nodes of a segment at which the teacher is asked.
            head_size: The hidden size of a head.
            trajectory_weight: For the squared distance to the teacher's guided estimates.
            readout_weight: For KL(teacher ‖ student) at the readout.
            ar_weight: For KL(teacher ‖ student) on the next token.
            head_learning_rate: For the heads. The adapters have the optimiser's own.
            lora: The adapters, which are all that trains of the backbone.
            block_size: By default the teacher's.
            sampler: StudentSampler, or a plain Sampler for autoregressive decoding.
        """
        for name, count in {"steps": steps, "fine_steps": fine_steps, "head_size": head_size}.items():
            require(count >= 1, f"{name} must be at least 1, not {count}.")
        require(fine_steps % steps == 0, f"fine_steps ({fine_steps}) must be a multiple of steps ({steps}).")
        require(
            min(score_temperature, head_learning_rate) > 0, "score_temperature and head_learning_rate must be positive."
        )
        require(guidance >= 0, "No weight may be negative.")
        self.check_settings(
            block_size=block_size,
            nodes=nodes,
            trajectory_weight=trajectory_weight,
            readout_weight=readout_weight,
            ar_weight=ar_weight,
        )
        super().__init__(backbone, lora=lora, **kwargs)
        # A saved student has its adapters merged into the weights, so its teacher is gone.
        self.has_teacher = "fine_steps" not in self.stored_settings
        embeddings = self.stored_weights.get("denoiser.geometry.embeddings")
        if embeddings is None:
            raise UserError(
                f"{self.backbone_name} has no geometry: PDDStudent's backbone must be a trained SigmaContinuous."
            )
        require(
            not self.stored_settings.get("distilled_steps"),
            f"{self.backbone_name} is distilled already, so it cannot teach the steps of a fine grid.",
        )
        self.steps = steps
        self.guidance = guidance
        self.score_temperature = score_temperature
        self.fine_steps = fine_steps
        self.nodes = nodes
        self.head_size = head_size
        self.trajectory_weight = trajectory_weight
        self.readout_weight = readout_weight
        self.ar_weight = ar_weight
        self.head_learning_rate = head_learning_rate
        self.block_size = block_size or self.stored_settings["block_size"]
        self.sampler = sampler
        if type(sampler) is Sampler:
            self.require_next_token_head("a Sampler")
        if self.has_teacher:
            self.warn_of_untrained_guidance(guidance, self.stored_settings.get("prefix_dropout"))
        for name in () if self.has_teacher else DISTILLED_SETTINGS:
            stored = self.stored_settings[name]
            require(
                getattr(self, name) == stored,
                f"{self.backbone_name} was distilled with {name} {stored}, which cannot change now.",
            )
        latent_size, width = embeddings.shape[1], self.backbone.token_embeddings.shape[1]
        self.denoiser = self.new_denoiser(latent_size, endpoints=(0, 1))
        self.heads = ResidualHeads(steps, fine_steps // steps, width, head_size, latent_size)
        self.restore_own_weights("denoiser." if self.has_teacher else "")
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(".lora_" in name or name.startswith("heads."))

    @staticmethod
    def check_settings(*, block_size: int | None, nodes: int, **others: Any) -> None:  # type: ignore[override]
        require(block_size is None or block_size >= 1, f"block_size must be at least 1, not {block_size}.")
        require(nodes >= 1, f"nodes must be at least 1, not {nodes}.")
        require(min(others[name] for name in LOSS_WEIGHTS) >= 0, "No weight may be negative.")

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        blocks, (totals, _) = self.cut(batch.whole), self._distil(batch)
        scored, targets = int(blocks.scored_count.sum()), len(batch.whole.next_token_targets)
        losses = {name: total / max(1, targets if name == "ar_kl" else scored) for name, total in totals.items()}
        return {"loss": self._combine(losses), **losses}

    def measures(self, batch: Batch) -> dict[str, Fraction]:
        totals, scored = self._distil(batch)
        targets = len(batch.local.next_token_targets)
        return {name: (total, targets if name == "ar_kl" else scored) for name, total in totals.items()}

    def derived_measures(self, measures: dict[str, float]) -> dict[str, float]:
        return {"loss": self._combine(measures)}

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [
            *self.optimizer.groups("adapters", self.backbone.parameters()),
            *self.optimizer.groups(
                "heads", self.heads.parameters(), learning_rate=self.head_learning_rate, decay=False
            ),
        ]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.has_teacher |= any(".lora_" in name for name in checkpoint["state_dict"])

    def as_export(self) -> Export:
        self.require_next_token_head("an export")
        return causal_export(
            self.sampler,
            "The autoregressive mode of a PDD student, with its adapters merged. The denoiser and the heads are left "
            "out, so it decodes one token at a time.",
        )

    def stepper(self, sampler: Sampler) -> Stepper:
        if type(sampler) is Sampler:
            self.require_next_token_head("a Sampler")
            return NextTokenStepper(self.backbone, sampler)
        if not isinstance(sampler, StudentSampler):
            raise UserError(f"A PDD student cannot decode with a {type(sampler).__name__}: use StudentSampler.")
        return StudentStepper(
            self.backbone, sampler, self.denoiser, self.block_size, self.heads, self.score_temperature
        )

    def _combine(self, losses: dict[str, Any]) -> Any:
        return (
            self.trajectory_weight * losses["trajectory"]
            + self.readout_weight * losses["readout_kl"]
            + self.ar_weight * losses.get("ar_kl", 0)
        )

    def _distil(self, batch: Batch) -> tuple[dict[str, Tensor], int]:
        """This share's sums of the three terms, and its number of scored tokens."""
        require(self.has_teacher, f"{self.backbone_name} is a saved student, without the teacher that its loss needs.")
        blocks, documents, size = self.cut(batch.whole), batch.local, self.block_size
        (mine, own), generator = self.own_blocks(batch, blocks), batch.generator("nodes")
        segment = (stratified_uniform(len(blocks), generator)[mine] * self.steps).long()
        nodes = torch.rand(len(blocks), self.fine_steps // self.steps, generator=generator)[mine]
        nodes = nodes.argsort(-1)[:, : self.nodes]
        noise = normal_by_document(batch, blocks.document[mine], (2, size, self.denoiser.latent_size), "latents")

        def copies(conditional: list[bool]) -> Streams:
            repeated = own[torch.arange(len(own)).repeat_interleave(len(conditional))]
            seeing = torch.tensor(conditional).repeat(len(own))
            return Streams.of(documents, repeated, size, conditional=seeing, next_token=self.has_autoregressive_mode)

        asked = [True] * nodes.shape[1] + [False] * nodes.shape[1] * (self.guidance != 1)
        plan = Truth.of(documents, own, size), segment, nodes, noise, copies([True, True]), copies([*asked, True])
        return self.launch(self._terms, *plan), int(own.scored_count.sum())

    def _terms(
        self, truth: Truth, segment: Tensor, nodes: Tensor, noise: Tensor, for_student: Streams, for_teacher: Streams
    ) -> dict[str, Tensor]:
        """Each block has a `segment` [M], and `nodes` [M, P] within it at which the teacher is asked."""
        denoiser, span = self.denoiser, self.fine_steps // self.steps
        grid, head = denoiser.geometry.schedule.grid(self.fine_steps), denoiser.rounded_head()

        # The student reads each block at its segment's start, and at the readout.
        gamma = grid[torch.stack([segment * span, torch.full_like(segment, self.fine_steps)], dim=1)][..., None, None]
        z = torch.stack([self.noised(truth, gamma[:, copy], noise[:, copy]) for copy in (0, 1)], dim=1)
        student = self._read(for_student, z, gamma)
        anchor = denoiser.mean(student.noisy[:, 0], z[:, 0], gamma[:, 0], head=head)
        estimates = self._estimates(segment, student.noisy[:, 0], anchor)

        # The teacher reads the states that the student visits, with and without the prefix, and the same readout.
        chosen, asked = (torch.arange(nodes.shape[0], device=nodes.device)[:, None], nodes), nodes.shape[1]
        with torch.no_grad(), self.backbone.adapters_off():
            visited = roll_out(z[:, 0] / alpha(gamma[:, 0]), estimates, grid[0] - grid[1], self.score_temperature)
            levels = grid[segment[:, None] * span + nodes][..., None, None]
            branches = 1 if self.guidance == 1 else 2
            states = torch.cat([alpha(levels) * visited[chosen]] * branches + [z[:, 1:]], dim=1)
            levels = torch.cat([levels] * branches + [gamma[:, 1:]], dim=1)
            teacher = self._read(for_teacher, states, levels)
            means = denoiser.mean(teacher.noisy[:, :-1], states[:, :-1], levels[:, :-1], head=head)
            target = guide(means[:, :asked], means[:, -asked:], self.guidance)

        table, readout = denoiser.geometry.table(), truth.at_scored(evidence(z[:, 1], gamma[:, 1]))

        def readout_kl(logits: Tensor, taught: Tensor, evidence: Tensor) -> Tensor:
            both = (denoiser.with_prior(x, evidence, table) for x in (logits, linear_in_fp32(taught, head)))
            return vocabulary.kl_divergence(*both)

        def ar_kl(logits: Tensor, taught: Tensor) -> Tensor:
            return vocabulary.kl_divergence(logits, self.backbone.logits(taught))

        taught, learnt = (truth.at_scored(side.noisy[:, -1]) for side in (teacher, student))
        totals = {
            "trajectory": truth.at_scored((estimates[chosen] - target).square().sum(-1).mean(1)).sum(),
            "readout_kl": fused_loss(
                [Product(learnt, head)], readout_kl, taught, readout, weights=1.0, in_fp32=True
            ).total,
        }
        if self.has_autoregressive_mode:
            product = self.backbone.head_product(student.next_token)
            totals["ar_kl"] = fused_loss([product], ar_kl, teacher.next_token, weights=1.0).total
        return totals

    def _read(self, streams: Streams, z: Tensor, gamma: Tensor) -> Hidden:
        """One pass over C copies of each block. z is [M, C, B, d]."""
        noisy, next_token = streams.read(self.backbone, self.denoiser.inputs(z, gamma).flatten(0, 1))
        return Hidden(noisy.unflatten(0, z.shape[:2]), next_token)

    def _estimates(self, segment: Tensor, hidden: Tensor, anchor: Tensor) -> Tensor:
        """Each block's estimates from the heads of its own segment, as [M, nodes, B, d]."""
        if segment.is_cpu:
            parts = [self.heads(own, hidden[segment == own], anchor[segment == own]) for own in range(self.steps)]
            return torch.cat(parts)[segment.argsort(stable=True).argsort()]
        # Beside a large backbone, running every head costs less than asking the device which are needed.
        every = torch.stack([self.heads(index, hidden, anchor) for index in range(self.steps)])
        return every[segment, torch.arange(segment.shape[0], device=segment.device)]
