"""Sigma's decoding steps. Every block takes the same number of passes, so a step is a whole block."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_dlm.backbone.cache import KVCache, Pass, Segment, lay_out_segments
from lit_dlm.backbone.decoders import Decoder
from lit_dlm.backbone.losses import map_chunks
from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.paged import PagedCache
from lit_dlm.decoding.choosing import Chooser
from lit_dlm.decoding.lasting import LastingStepper
from lit_dlm.decoding.row import Row
from lit_dlm.decoding.stopwatch import Stopwatch
from lit_dlm.decoding.verify import read_verified, verify
from lit_dlm.errors import require
from lit_dlm.methods.sigma.denoiser import Denoiser, evidence, expected_embedding
from lit_dlm.methods.sigma.samplers import DiffusionSampler, WindowSampler
from lit_dlm.methods.sigma.schedule import alpha
from lit_dlm.methods.sigma.solvers import Noise, Point, count_draws
from lit_dlm.methods.sigma.steering import guide, sharpen
from lit_dlm.methods.sigma.window import Window

log = logging.getLogger(__name__)

#: One pass: (level of the grid, z, estimate, finish, *args) → `finish(hidden, z, γ, *args)`
Read = Callable[..., Tensor]


class Denoised(NamedTuple):
    z: Tensor  # [R, B, d]
    estimate: Tensor | None  # to condition the next pass on
    shown: list[Tensor]  # [R, B, d] after each pass, for watchers


class WindowStepper(LastingStepper):
    """Draw noise, walk it down `grid`, and read the tokens out at its last level. All of that is one launch."""

    sampler: WindowSampler
    #: For each branch of a denoising pass, whether it sees the text before the block.
    branches: tuple[bool, ...] = (True,)
    #: How often a block draws noise.
    draws = 1

    def __init__(
        self, backbone: Backbone, sampler: WindowSampler, denoiser: Denoiser, block_size: int, grid: Tensor
    ) -> None:
        super().__init__(backbone, sampler)
        self.commit = sampler.commit or block_size
        require(self.commit <= block_size, f"commit ({self.commit}) is more than the block size ({block_size}).")
        self.denoiser, self.block_size, self.scratch = denoiser, block_size, 2 * block_size
        self.grid: Tensor = grid
        self.levels: list[float] = grid.tolist()
        self.solver_steps = len(self.levels) - 1

    def made_from(self) -> Any:
        return self.denoiser, self.block_size, self.levels

    def use(self, decoder: Decoder, cache: PagedCache) -> None:
        super().use(decoder, cache)
        self.denoiser = decoder.speed_up(self.denoiser)

    @abstractmethod
    def denoise(self, read: Read, noise: Noise) -> Denoised:
        """From pure noise, in `solver_steps` passes."""

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        window, noise = self.open_window(cache, rows, last_pass="readout")
        chooser = self.chooser(rows)
        uniform = self.uniform(chooser, rows, self.commit)
        tokens, _, shown = self.launch.several_passes(self._block, window, noise, self._tokens, chooser, uniform)
        self.show(rows, shown)
        for row, chosen in zip(rows, tokens.tolist(), strict=True):
            row.extend(chosen)

    def open_window(self, cache: KVCache, rows: Sequence[Row], *, last_pass: str) -> tuple[Window, Tensor]:
        """Plan and count a block's passes, and draw its noise [R, draws, B, d], each row's from its own generator."""
        window = Window.plan(cache, rows, self.block_size, self.branches, self.solver_steps)
        for row in rows:
            for kind in ["decode"] * self.solver_steps + [last_pass]:
                row.count_pass(kind)
        shape = self.block_size, self.denoiser.latent_size
        noise = [torch.randn(shape, generator=row.generator) for row in rows for _ in range(self.draws)]
        return window, torch.stack(noise).view(len(rows), -1, *shape).to(self.grid.dtype)

    def _block(
        self, window: Window, noise: Tensor, finish: Callable[..., Tensor], *args: Any
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """What `finish` makes of the last pass, the clean stream's last state in the first, and the latents to show."""
        clean_states = []

        def read(level: int, z: Tensor, estimate: Tensor | None, finish: Callable[..., Tensor], *args: Any) -> Tensor:
            reading = window.last if level == self.solver_steps else window.later if level else window.first
            assert reading is not None
            inputs = *reading, z, self.grid[level], torch.zeros_like(z) if estimate is None else estimate
            result, last_clean = self.launch.compiled(self._pass)(*inputs, finish, *args)
            clean_states.append(last_clean)
            return result

        z, estimate, shown = self.denoise(read, iter(noise.unbind(1)).__next__)
        result = read(self.solver_steps, z, estimate, finish, *args)
        return result, clean_states[0], torch.stack(shown, dim=1) if shown else None

    def ahead(self, row: Row) -> Sequence[int | None]:
        return [None] * self.commit

    def show(self, rows: Sequence[Row], shown: Tensor | None) -> None:
        """A watcher sees, for each pass, the tokens that lie nearest to the latents [R, passes, B, d]."""
        for index, row in enumerate(rows):
            for latents in shown[index] if shown is not None and row.watcher else ():
                row.show((latents[: self.commit].float() @ self.denoiser.geometry.table().T).argmax(-1).tolist())

    def readout_logits(self, hidden: Tensor, z: Tensor, gamma: Tensor) -> Tensor:
        """[R · commit, V]: conditional and unsteered."""
        states, latent = (x[:, : self.commit].flatten(0, 1) for x in (hidden[:, 0], evidence(z, gamma)))
        return self.denoiser.logits(states, latent, self.denoiser.geometry.table())

    def _tokens(self, hidden: Tensor, z: Tensor, gamma: Tensor, chooser: Chooser, uniform: Tensor) -> Tensor:
        return chooser.choose(self.readout_logits(hidden, z, gamma), uniform.flatten()).view_as(uniform)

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
        """`finish(hidden [R, branches, B, H], z, γ, *args)`, and the state [R, H] of each row's last clean token.

        Only the first branch is conditioned on `estimate`.
        """
        backbone, branches = self.backbone, (outputs.shape[1] - 1) // self.block_size
        noisy = torch.stack([self.denoiser.inputs(z, gamma, given) for given in (estimate, None)[:branches]], dim=1)
        embeddings = inputs.fill(backbone.embed(inputs.token_ids.clamp(min=0)), noisy.flatten(0, 2).to(backbone.dtype))
        hidden = backbone(embeddings, inputs.layout, outputs.flatten()).unflatten(0, outputs.shape)
        return finish(hidden[:, :-1].unflatten(1, (branches, -1)), z, gamma, *args), hidden[:, -1]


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
        walked = self.levels[: self.solver_steps + 1]
        self.draws = 1 + count_draws(sampler.solver, walked, (1, block_size, denoiser.latent_size))
        self._warn_of_overshoot(walked)

    def denoise(self, read: Read, noise: Noise) -> Denoised:
        sampler = self.sampler
        y, estimate, before, shown = noise() / alpha(self.grid[0]), None, None, []
        for index in range(self.solver_steps):
            conditional, guided = read(index, alpha(self.grid[index]) * y, estimate, self._means).unbind(2)
            here = Point(self.levels[index], y, sharpen(guided, y, sampler.score_temperature))
            y, before = sampler.solver.step(here, self.levels[index + 1], before, noise), here
            estimate = conditional if sampler.self_conditioning else None
            shown.append(guided)
        return Denoised(alpha(self.grid[self.solver_steps]) * y, estimate, shown)

    def _warn_of_overshoot(self, levels: Sequence[float]) -> None:
        solver, score_temperature = self.sampler.solver, self.sampler.score_temperature
        stride = max((solver.stride((t - s) / 2) for t, s in pairwise(levels)), default=0)
        if score_temperature < stride:
            log.warning(
                f"With this grid, {type(solver).__name__} overshoots at a score_temperature below {stride:.2f}, "
                f"and it is {score_temperature}: raise it, or take more steps."
            )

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

    skips_readout = True

    def prefill(self, cache: KVCache, rows: Sequence[Row], stops: Sequence[int]) -> None:
        # The prompt's last token too, so that its state has the very bits that plain decoding gives it.
        for row, state in zip(*self.prefill_prompts(cache, rows, stops, yields_token=False), strict=True):
            row.state = state

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        stopwatch, size = Stopwatch(self.backbone.device), self.commit
        window, noise = self.open_window(cache, rows, last_pass="decode")
        drafts, last_clean, shown = self.launch.several_passes(self._block, window, noise, self._drafts)
        for index, row in enumerate(rows):
            if row.state is not None:
                last_clean[index], row.state = row.state, None
        stopwatch.mark()
        self.show(rows, shown)
        segments = [
            Segment.block_causal(row.slot, row.cached, Pass.places(i * size, size)) for i, row in enumerate(rows)
        ]
        inputs, outputs = lay_out_segments(cache, segments), torch.arange(drafts.numel()).view_as(drafts)
        chooser = self.chooser(rows)
        uniform = self.uniform(chooser, rows, 1 + size)
        verified = self.launch(self._verify, inputs, outputs, drafts, last_clean, chooser, uniform)
        stopwatch.mark()
        committed, (draft_time, verify_time) = read_verified(verified), stopwatch.laps()
        for row, tokens in zip(rows, committed, strict=True):
            row.count_pass("verify")
            row.cached += len(tokens) - 1
            row.commit_round("self", size - 1, tokens, draft_time=draft_time, verify_time=verify_time, given=1)

    def _drafts(self, hidden: Tensor, z: Tensor, gamma: Tensor) -> Tensor:
        return self.readout_logits(hidden, z, gamma).argmax(-1).view(len(z), -1)

    def _verify(
        self, inputs: Pass, outputs: Tensor, drafts: Tensor, last_clean: Tensor, chooser: Chooser, uniform: Tensor
    ) -> Tensor:
        backbone = self.backbone
        first = chooser.choose(backbone.logits(last_clean), uniform[:, 0])[:, None]
        token_ids = inputs.fill(inputs.token_ids, torch.cat([first, drafts[:, 1:]], dim=1).flatten())
        logits = backbone.logits(backbone(token_ids, inputs.layout, outputs.flatten())).unflatten(0, outputs.shape)
        return torch.cat([first, verify(chooser, logits, drafts[:, 1:], uniform[:, 1:])], dim=1)
