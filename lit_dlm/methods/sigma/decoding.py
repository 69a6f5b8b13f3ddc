"""Sigma's decoding steps. Every block takes the same number of passes, so a step is a whole block."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lit_dlm.backbone.cache import KVCache, Pass, Segment, lay_out_segments
from lit_dlm.backbone.losses import map_chunks
from lit_dlm.backbone.model import Backbone
from lit_dlm.decoding.row import Row
from lit_dlm.decoding.stepper import Stepper
from lit_dlm.decoding.stopwatch import Stopwatch
from lit_dlm.decoding.verify import read_verified, verify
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
        window, steps = self.open_window(cache, rows), len(self.levels) - 1
        z, estimate = self.denoise(window, steps)
        uniform = self.sampler.uniform([row.generator for row in rows], self.commit)
        tokens = self.read(window, z, steps, estimate, self._tokens, uniform, kind="readout")
        for row, chosen in zip(rows, tokens.tolist(), strict=True):
            row.extend(chosen)

    def open_window(self, cache: KVCache, rows: Sequence[Row]) -> Window:
        return Window(cache, rows, self.block_size, self.denoiser.latent_size, self.backbone.device)

    def read(
        self,
        window: Window,
        z: Tensor,
        level: int,
        estimate: Tensor | None,
        finish: Callable[..., Tensor],
        *args: Any,
        sees_prefix: tuple[bool, ...] = (True,),
        kind: str = "decode",
    ) -> Tensor:
        """One pass over z at a level of the grid, and `finish(hidden [R, branches, B, H], z, γ, *args)`.

        Only the first branch is conditioned on `estimate`.
        """
        reading, estimate = window.next_pass(sees_prefix, kind), torch.zeros_like(z) if estimate is None else estimate
        result, last_clean = self.launch(self._pass, *reading, z, self.grid[level], estimate, finish, *args)
        if window.last_clean is None:
            window.last_clean = last_clean
        return result

    def ahead(self, row: Row) -> Sequence[int | None]:
        return [None] * self.commit

    def show(self, window: Window, latents: Tensor) -> None:
        """A watcher sees the tokens that lie nearest to the latents [R, B, d]."""
        for index, row in enumerate(window.rows):
            if row.watcher:
                row.show((latents[index, : self.commit].float() @ self.denoiser.geometry.table().T).argmax(-1).tolist())

    def readout_logits(self, hidden: Tensor, z: Tensor, gamma: Tensor) -> Tensor:
        """[R · commit, V]: conditional and unsteered."""
        states, latent = (x[:, : self.commit].flatten(0, 1) for x in (hidden[:, 0], evidence(z, gamma)))
        return self.denoiser.logits(states, latent, self.denoiser.geometry.table())

    def _tokens(self, hidden: Tensor, z: Tensor, gamma: Tensor, uniform: Tensor) -> Tensor:
        return self.sampler.choose(self.readout_logits(hidden, z, gamma), uniform.flatten()).view_as(uniform)

    def _pass(
        self,
        inputs: Pass,
        outputs: Tensor,
        z: Tensor,
        gamma: Tensor,
        estimate: Tensor,
        finish: Callable[..., Tensor],
        *args: Any,
    ) -> tuple[Tensor, Tensor]:
        backbone, branches = self.backbone, (outputs.shape[1] - 1) // self.block_size
        noisy = torch.stack([self.denoiser.inputs(z, gamma, given) for given in (estimate, None)[:branches]], dim=1)
        embeddings = inputs.fill(backbone.embed(inputs.token_ids.clamp(min=0)), noisy.flatten(0, 2).to(backbone.dtype))
        hidden = backbone(embeddings, inputs.layout, outputs.flatten()).unflatten(0, outputs.shape)
        return finish(hidden[:, :-1].unflatten(1, (branches, -1)), z, gamma, *args), hidden[:, -1]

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
        sees_prefix = (True,) if sampler.guidance == 1 else (True, sampler.guide_against == "no_self_conditioning")
        for index in range(steps):
            z = alpha(self.grid[index]) * y
            conditional, guided = self.read(window, z, index, estimate, self._means, sees_prefix=sees_prefix).unbind(2)
            here = Point(self.levels[index], y, sharpen(guided, y, sampler.score_temperature))
            y, before = sampler.solver.step(here, self.levels[index + 1], before, window.noise), here
            estimate = conditional if sampler.self_conditioning else None
            self.show(window, guided)
        return alpha(self.grid[steps]) * y, estimate

    def _means(self, hidden: Tensor, z: Tensor, gamma: Tensor) -> Tensor:
        """[R, B, 2, d]: the conditional mean embedding, and the guided one."""
        sampler, denoiser, table = self.sampler, self.denoiser, self.denoiser.geometry.table()

        def mean(logits: Tensor) -> Tensor:
            return expected_embedding(logits, table)

        def of_chunk(evidence: Tensor, hidden: Tensor) -> Tensor:
            # All branches in one product, so that the head is read once.
            repeated = evidence.repeat(len(hidden[0]), 1)
            logits = denoiser.logits(hidden.transpose(0, 1).flatten(0, 1), repeated, table).split(len(hidden))
            conditional = mean(logits[0])
            if sampler.logit_temperature != 1:
                logits = tuple(branch / sampler.logit_temperature for branch in logits)
            if len(logits) == 2 and sampler.guide_in == "logits":
                return torch.stack([conditional, mean(guide(logits[0], logits[1], sampler.guidance))], dim=1)
            guided = conditional if sampler.logit_temperature == 1 else mean(logits[0])
            if len(logits) == 2:
                guided = guide(guided, mean(logits[1]), sampler.guidance)
            return torch.stack([conditional, guided], dim=1)

        rows = evidence(z, gamma).flatten(0, 1), hidden.transpose(1, 2).flatten(0, 1)
        return map_chunks(of_chunk, *rows, width=hidden.shape[1] * len(table)).to(z.dtype).unflatten(0, z.shape[:2])


class SpeculativeStepper(DiffusionStepper):
    """A round is `steps` passes to draft and one to verify. The first also reads the last final token, so the
    block's first token comes from the causal stream, and the draft is the rest."""

    def prefill_length(self, row: Row) -> int:
        return row.prompt_length - 1

    def solver_steps(self) -> int:
        return self.sampler.steps - 1

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        stopwatch = Stopwatch(self.backbone.device)
        window, steps, size = self.open_window(cache, rows), self.solver_steps(), self.commit
        z, estimate = self.denoise(window, steps)
        drafts = self.read(window, z, steps, estimate, self._drafts)
        stopwatch.mark()
        segments = [
            Segment.block_causal(row.slot, row.cached, Pass.places(i * size, size)) for i, row in enumerate(rows)
        ]
        inputs, outputs = lay_out_segments(cache, segments), torch.arange(drafts.numel()).view_as(drafts)
        uniform = self.sampler.uniform([row.generator for row in rows], 1 + size)
        verified = self.launch(self._verify, inputs, outputs, drafts, window.last_clean, uniform)
        stopwatch.mark()
        committed, (draft_time, verify_time) = read_verified(verified), stopwatch.laps()
        for row, tokens in zip(rows, committed, strict=True):
            row.count_pass("verify")
            row.cached += len(tokens) - 1
            row.commit_round("self", size - 1, tokens, draft_time=draft_time, verify_time=verify_time, given=1)

    def _drafts(self, hidden: Tensor, z: Tensor, gamma: Tensor) -> Tensor:
        return self.readout_logits(hidden, z, gamma).argmax(-1).view(len(z), -1)

    def _verify(self, inputs: Pass, outputs: Tensor, drafts: Tensor, last_clean: Tensor, uniform: Tensor) -> Tensor:
        backbone = self.backbone
        first = self.sampler.choose(backbone.logits(last_clean), uniform[:, 0])[:, None]
        token_ids = inputs.fill(inputs.token_ids, torch.cat([first, drafts[:, 1:]], dim=1).flatten())
        logits = backbone.logits(backbone(token_ids, inputs.layout, outputs.flatten())).unflatten(0, outputs.shape)
        return torch.cat([first, verify(self.sampler, logits, drafts[:, 1:], uniform[:, 1:])], dim=1)
