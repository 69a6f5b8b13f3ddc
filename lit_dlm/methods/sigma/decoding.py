"""Sigma's decoding steps. Every block takes the same number of passes, so a step is a whole block."""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from lit_dlm.backbone.cache import KVCache, Segment, lay_out_segments
from lit_dlm.backbone.losses import map_chunks
from lit_dlm.backbone.model import Backbone
from lit_dlm.decoding.row import Row
from lit_dlm.decoding.stepper import Stepper
from lit_dlm.decoding.verify import verify
from lit_dlm.errors import require
from lit_dlm.methods.sigma.denoiser import Denoiser, evidence, expected_embedding
from lit_dlm.methods.sigma.samplers import DiffusionSampler, WindowSampler
from lit_dlm.methods.sigma.schedule import alpha
from lit_dlm.methods.sigma.solvers import Point, Solver
from lit_dlm.methods.sigma.steering import guide, sharpen
from lit_dlm.methods.sigma.window import Window

log = logging.getLogger(__name__)


class WindowStepper(Stepper):
    """Draw noise, walk it down `grid`, and read the tokens out at its last level."""

    sampler: WindowSampler

    def __init__(
        self, backbone: Backbone, sampler: WindowSampler, denoiser: Denoiser, block_size: int, grid: Tensor
    ) -> None:
        super().__init__(backbone, sampler)
        self.commit = sampler.commit or block_size
        require(self.commit <= block_size, f"commit ({self.commit}) is more than the block size ({block_size}).")
        self.denoiser, self.block_size, self.scratch = denoiser, block_size, 2 * block_size
        self.grid: Tensor = grid
        self.levels: list[float] = grid.tolist()

    @abstractmethod
    def denoise(self, window: Window, steps: int) -> tuple[Tensor, Tensor | None]:
        """z [R, B, d] after this many steps from pure noise, and the estimate to condition the next pass on."""

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        window = Window(self.backbone, self.denoiser, cache, rows, self.block_size)
        logits = self.logits_after(window, len(self.levels) - 1, "readout")
        tokens = self.sampler.choose(logits.flatten(0, 1), [row.generator for row in rows for _ in range(self.commit)])
        for row, chosen in zip(rows, tokens.view(len(rows), -1).tolist(), strict=True):
            row.extend(chosen)

    def logits_after(self, window: Window, steps: int, kind: str) -> Tensor:
        """[R, commit, V]: conditional and unsteered, from one more pass."""
        z, estimate = self.denoise(window, steps)
        [hidden] = window.read(self.denoiser.inputs(z, self.grid[steps], estimate)[None], kind=kind)
        hidden, latent = (x[:, : self.commit].flatten(0, 1) for x in (hidden, evidence(z, self.grid[steps])))
        return self.denoiser.logits(hidden, latent, self.denoiser.geometry.table()).unflatten(0, (len(z), -1))

    def warn_of_overshoot(self, solver: Solver, score_temperature: float, steps: int) -> None:
        stride = max((solver.stride((t - s) / 2) for t, s in pairwise(self.levels[: steps + 1])), default=0)
        if score_temperature < stride:
            log.warning(
                f"With this grid, {type(solver).__name__} overshoots at a score_temperature below {stride:.2f}, "
                f"and it is {score_temperature}: raise it, or take more steps."
            )


class DiffusionStepper(WindowStepper):
    sampler: DiffusionSampler

    def __init__(self, backbone: Backbone, sampler: DiffusionSampler, denoiser: Denoiser, block_size: int) -> None:
        grid = denoiser.geometry.schedule.grid(sampler.steps, learned=sampler.grid == "learned")
        super().__init__(backbone, sampler, denoiser, block_size, grid)
        self.warn_of_overshoot(sampler.solver, sampler.score_temperature, self.solver_steps())

    def solver_steps(self) -> int:
        return self.sampler.steps

    def denoise(self, window: Window, steps: int) -> tuple[Tensor, Tensor | None]:
        sampler = self.sampler
        y, estimate, before = window.noise() / alpha(self.grid[0]), None, None
        for index in range(steps):
            conditional, guided = self._estimates(window, alpha(self.grid[index]) * y, self.grid[index], estimate)
            here = Point(self.levels[index], y, sharpen(guided, y, sampler.score_temperature))
            y, before = sampler.solver.step(here, self.levels[index + 1], before, window.noise), here
            estimate = conditional if sampler.self_conditioning else None
        return alpha(self.grid[steps]) * y, estimate

    def _estimates(self, window: Window, z: Tensor, gamma: Tensor, estimate: Tensor | None) -> Sequence[Tensor]:
        """The conditional mean embedding, and the guided one."""
        sampler, denoiser, table = self.sampler, self.denoiser, self.denoiser.geometry.table()
        inputs, sees_prefix = [denoiser.inputs(z, gamma, estimate)], [True]
        if sampler.guidance != 1:
            inputs.append(denoiser.inputs(z, gamma))
            sees_prefix.append(sampler.guide_against == "no_self_conditioning")
        hidden = window.read(torch.stack(inputs), tuple(sees_prefix))

        def mean(logits: Tensor) -> Tensor:
            return expected_embedding(logits, table)

        def of_chunk(evidence: Tensor, *branches: Tensor) -> Tensor:
            logits = [denoiser.logits(branch, evidence, table) for branch in branches]
            conditional = mean(logits[0])
            if sampler.logit_temperature != 1:
                logits = [branch / sampler.logit_temperature for branch in logits]
            if len(logits) == 2 and sampler.guide_in == "logits":
                return torch.stack([conditional, mean(guide(logits[0], logits[1], sampler.guidance))], dim=1)
            guided = conditional if sampler.logit_temperature == 1 else mean(logits[0])
            if len(logits) == 2:
                guided = guide(guided, mean(logits[1]), sampler.guidance)
            return torch.stack([conditional, guided], dim=1)

        means = map_chunks(of_chunk, evidence(z, gamma).flatten(0, 1), *hidden.flatten(1, 2), width=len(table))
        return means.to(z.dtype).unflatten(0, z.shape[:2]).unbind(2)


class SpeculativeStepper(DiffusionStepper):
    """A round is `steps` passes to draft and one to verify. The first also reads the last final token, so the
    block's first token comes from the causal stream, and the draft is the rest."""

    def prefill_length(self, row: Row) -> int:
        return row.prompt_length - 1

    def solver_steps(self) -> int:
        return self.sampler.steps - 1

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        window = Window(self.backbone, self.denoiser, cache, rows, self.block_size)
        drafts = self.logits_after(window, self.solver_steps(), "decode").argmax(-1)
        assert window.last_clean is not None
        generators = [row.generator for row in rows]
        drafts[:, 0] = self.sampler.choose(self.backbone.logits(window.last_clean), generators)
        blocks = drafts.tolist()
        segments = [Segment.block_causal(row.slot, row.cached, block) for row, block in zip(rows, blocks, strict=True)]
        logits = self.backbone.logits(self.backbone(*lay_out_segments(cache, segments))).unflatten(0, drafts.shape)
        for row, block, tokens in zip(
            rows, blocks, verify(self.sampler, logits, drafts[:, 1:], generators), strict=True
        ):
            row.count_pass("verify")
            row.cached += len(tokens)
            row.extend([block[0], *tokens])
