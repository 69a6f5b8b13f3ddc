"""Sigma's decoding steps: diffusion, and self-speculation."""

import logging
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from lit_dlm.backbone.kv.cache import KVCache
from lit_dlm.backbone.losses import map_chunks
from lit_dlm.backbone.model import Backbone
from lit_dlm.engine.row import Row
from lit_dlm.engine.stepping.stopwatch import Stopwatch
from lit_dlm.methods.shared.speculation import SelfSpeculativeStepper
from lit_dlm.methods.sigma.denoiser import Denoiser, evidence
from lit_dlm.methods.sigma.samplers import DiffusionSampler
from lit_dlm.methods.sigma.schedule import alpha
from lit_dlm.methods.sigma.solvers import DDPM, Noise, Point, Renoise, Solver
from lit_dlm.methods.sigma.steering import guide, sharpen
from lit_dlm.methods.sigma.steppers.window_stepper import Read, Walk, WindowStepper

log = logging.getLogger(__name__)


class DiffusionStepper(WindowStepper):
    sampler: DiffusionSampler
    #: Whether the last of the sampler's steps is the pass that gives the tokens.
    skips_readout = False

    def __init__(self, backbone: Backbone, sampler: DiffusionSampler, denoiser: Denoiser, block_size: int) -> None:
        grid = denoiser.geometry.schedule.grid(sampler.steps, learned=sampler.grid == "learned")
        super().__init__(backbone, sampler, denoiser, block_size, grid)
        self.solver_steps -= self.skips_readout
        if sampler.guidance != 1:
            self.branches = True, sampler.guide_against == "no_self_conditioning"
        # A solver from outside may draw as it likes, or keep state on the host, so it runs between the launches.
        is_built_in = type(sampler.solver).__module__ == Solver.__module__
        self.draws = 1 + self.solver_steps * isinstance(sampler.solver, DDPM | Renoise) if is_built_in else None
        self._warn_of_overshoot(self.levels[: self.solver_steps + 1])

    def denoise(self, read: Read, noise: Noise) -> Walk[tuple[Tensor, Tensor | None]]:
        sampler = self.sampler
        y, estimate, before = noise() / alpha(self.grid[0]), None, None
        for index in range(self.solver_steps):
            conditional, guided = read(index, alpha(self.grid[index]) * y, estimate, self._means).unbind(2)
            here = Point(self.levels[index], y, sharpen(guided, y, sampler.score_temperature))
            y, before = sampler.solver.step(here, self.levels[index + 1], before, noise), here
            estimate = conditional if sampler.self_conditioning else None
            yield guided
        return alpha(self.grid[self.solver_steps]) * y, estimate

    def _warn_of_overshoot(self, levels: Sequence[float]) -> None:
        solver, score_temperature = self.sampler.solver, self.sampler.score_temperature
        stride = max((solver.stride((t - s) / 2) for t, s in pairwise(levels)), default=0)
        if score_temperature < stride:
            log.warning(
                f"With this grid, {type(solver).__name__} overshoots at a score_temperature below {stride:.2f}, "
                f"and it is {score_temperature}: raise it{', or take more steps' if stride < 1 else ''}."
            )

    def _means(self, hidden: Tensor, z: Tensor, gamma: Tensor) -> Tensor:
        """[R, B, 2, d]: the conditional mean embedding, and the guided one."""
        sampler, denoiser, table = self.sampler, self.denoiser, self.denoiser.geometry.table()

        def of_chunk(evidence: Tensor, hidden: Tensor) -> Tensor:
            def mean(logits: Tensor, temperature: float = sampler.logit_temperature) -> Tensor:
                scaled = (logits, evidence) if temperature == 1 else (logits / temperature, evidence / temperature)
                return denoiser.expected_embedding(*scaled, table)

            # All branches in one matmul, so that the head is read once. They have the same prior.
            logits = denoiser.head_logits(hidden.transpose(0, 1).flatten(0, 1)).split(len(hidden))
            conditional = mean(logits[0], 1)
            if len(logits) == 2 and sampler.guide_in == "logits":
                return torch.stack([conditional, mean(guide(logits[0], logits[1], sampler.guidance))], dim=1)
            guided = conditional if sampler.logit_temperature == 1 else mean(logits[0])
            if len(logits) == 2:
                guided = guide(guided, mean(logits[1]), sampler.guidance)
            return torch.stack([conditional, guided], dim=1)

        rows = evidence(z, gamma).flatten(0, 1), hidden.transpose(1, 2).flatten(0, 1)
        return map_chunks(of_chunk, *rows, width=hidden.shape[1] * len(table)).to(z.dtype).unflatten(0, z.shape[:2])


class SpeculativeStepper(DiffusionStepper, SelfSpeculativeStepper):
    """A round is `steps` passes to draft and one to verify."""

    skips_readout = True

    def round(self, cache: KVCache, rows: Sequence[Row], *, at_once: bool) -> Walk[None]:
        stopwatch, prefilled = Stopwatch(self.backbone.device), [row.state for row in rows]
        drafts, last_clean = yield from self.block(cache, rows, "decode", lambda: (self._drafts,), at_once=at_once)
        self.verify_blocks(cache, rows, drafts, last_clean, prefilled, stopwatch)

    def block_noise(self, rows: Sequence[Row]) -> Tensor:
        return self._noise(rows)

    def block_inputs(self, noise: Tensor) -> Tensor:
        return self.denoiser.inputs(noise, self.grid[0])

    def block_drafts(self, hidden: Tensor, noise: Tensor) -> Tensor:
        return self._drafts(hidden[:, None], noise, self.grid[0])

    def _drafts(self, hidden: Tensor, z: Tensor, gamma: Tensor) -> Tensor:
        return self.readout_logits(hidden, z, gamma).argmax(-1).view(len(z), -1)


class OnePassStepper(SpeculativeStepper):
    """Drafts are read out of pure noise, in the pass that verifies those before them."""

    step, ahead = SelfSpeculativeStepper.step, SelfSpeculativeStepper.ahead

    def __init__(self, backbone: Backbone, sampler: DiffusionSampler, denoiser: Denoiser, block_size: int) -> None:
        super().__init__(backbone, sampler, denoiser, block_size)
        self.set_blocks(block_size, one_pass=True)
