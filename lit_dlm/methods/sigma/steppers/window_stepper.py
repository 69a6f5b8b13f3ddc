"""Decoding a block of latents at a time. Every block takes the same number of passes, so a step is a whole block."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lit_dlm.backbone.decoders import Decoder
from lit_dlm.backbone.kv.cache import KVCache, Pass
from lit_dlm.backbone.kv.paged import PagedCache
from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.transfer import upload
from lit_dlm.engine.row import Row, unless_not_finite
from lit_dlm.engine.stepping.choosing import Chooser
from lit_dlm.engine.stepping.lasting import LastingStepper
from lit_dlm.errors import require
from lit_dlm.methods.sigma.denoiser import Denoiser, evidence
from lit_dlm.methods.sigma.samplers import WindowSampler
from lit_dlm.methods.sigma.solvers import Noise
from lit_dlm.methods.sigma.steppers.window import Window, plan_pass

#: One pass: (level of the grid, z, estimate, finish, *args) → `finish(hidden, z, γ, *args)`
Read = Callable[..., Tensor]
Result = TypeVar("Result")
#: Yields latents [R, B, d] to show after each denoising pass.
Walk = Generator[Tensor, None, Result]


class Paused(NamedTuple):
    """A watched row in the middle of a block."""

    rest: Iterator[Tensor]
    ahead: list[int]


class WindowStepper(LastingStepper):
    """Draw noise, walk it down `grid`, and read the tokens out at its last level. All of that is one launch."""

    sampler: WindowSampler
    #: For each branch of a denoising pass, whether it sees the text before the block.
    branches: tuple[bool, ...] = (True,)
    #: How often a block draws noise. If that is not known beforehand, each pass is a launch of its own.
    draws: int | None = 1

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
    def denoise(self, read: Read, noise: Noise) -> Walk[tuple[Tensor, Tensor | None]]:
        """z [R, B, d] after `solver_steps` passes from pure noise, and the estimate to condition the next pass on."""

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        # Without graphs a block may take seconds, so a watched row goes one pass a step, and is seen after each.
        watched = [row for row in rows if row.watcher and not self.launch.static]
        if others := [row for row in rows if row not in watched]:
            for latents in self.round(cache, others, at_once=self.draws is not None):
                for row, own in zip(others, latents, strict=True):
                    if row.watcher:
                        row.show(self._nearest_tokens(own))
        for row in watched:
            rest = row.state.rest if isinstance(row.state, Paused) else self.round(cache, [row], at_once=False)
            reached = next(rest, None)
            row.state = None if reached is None else Paused(rest, self._nearest_tokens(reached[0]))

    def ahead(self, row: Row) -> Sequence[int | None]:
        return row.state.ahead if isinstance(row.state, Paused) else [None] * self.commit

    def round(self, cache: KVCache, rows: Sequence[Row], *, at_once: bool) -> Walk[None]:
        """Extend the rows by a block."""

        def choice() -> tuple[Any, ...]:
            chooser = self.chooser(rows)
            return self._tokens, chooser, self.uniform(chooser, rows, self.commit)

        tokens, _ = yield from self.block(cache, rows, "readout", choice, at_once=at_once)
        for row, chosen in zip(rows, tokens.tolist(), strict=True):
            row.extend(chosen)

    def block(
        self, cache: KVCache, rows: Sequence[Row], kind: str, ending: Callable[[], tuple[Any, ...]], *, at_once: bool
    ) -> Walk[tuple[Tensor, Tensor]]:
        """The result of the last pass, which is of this `kind`, and the clean stream's last state in the first.

        `ending` gives that pass's `finish` and arguments. It is called after all the noise has been drawn.
        """
        for row in rows:
            for name in ["decode"] * self.solver_steps + [kind]:
                row.count_pass(name)
        if at_once:
            window = Window.plan(cache, rows, self.block_size, self.branches, self.solver_steps)
            noise = torch.stack([self._noise(rows) for _ in range(self.draws or 0)], dim=1)
            result, last_clean, shown = self.launch.several_passes(self._whole_block, window, noise, *ending())
            yield from shown if any(row.watcher for row in rows) else ()
            return result, last_clean

        def run(level: int, *args: Any) -> tuple[Tensor, Tensor]:
            branches = self.branches if level < self.solver_steps else (True,)
            return self.launch(self._pass, *plan_pass(cache, rows, self.block_size, branches), *args)

        return (yield from self._walk(run, lambda: upload(self._noise(rows), self.grid.device), ending))

    def _whole_block(self, window: Window, noise: Tensor, *ending: Any) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        def run(level: int, *args: Any) -> tuple[Tensor, Tensor]:
            reading = window.last if level == self.solver_steps else window.later if level else window.first
            assert reading is not None
            return self.launch.compiled(self._pass)(*reading, *args)

        walk, shown = self._walk(run, iter(noise.unbind(1)).__next__, lambda: ending), []
        try:
            while True:
                shown.append(next(walk))
        except StopIteration as end:
            result, last_clean = end.value
        return result, last_clean, tuple(shown)

    def _walk(
        self, run: Callable[..., tuple[Tensor, Tensor]], noise: Noise, ending: Callable[[], tuple[Any, ...]]
    ) -> Walk[tuple[Tensor, Tensor]]:
        clean_states = []

        def read(level: int, z: Tensor, estimate: Tensor | None, *finishing: Any) -> Tensor:
            estimate = torch.zeros_like(z) if estimate is None else estimate
            result, last_clean = run(level, z, self.grid[level], estimate, *finishing)
            clean_states.append(last_clean)
            return result

        z, estimate = yield from self.denoise(read, noise)
        return read(self.solver_steps, z, estimate, *ending()), clean_states[0]

    def _noise(self, rows: Sequence[Row]) -> Tensor:
        """[R, B, d] on the host, each row's from its own generator."""
        shape = self.block_size, self.denoiser.latent_size
        return torch.stack([torch.randn(shape, generator=row.generator) for row in rows]).to(self.grid.dtype)

    def _nearest_tokens(self, latents: Tensor) -> list[int]:
        return (latents[: self.commit].float() @ self.denoiser.geometry.table().T).argmax(-1).tolist()

    def readout_logits(self, hidden: Tensor, z: Tensor, gamma: Tensor) -> Tensor:
        """[R · commit, V]: conditional and unsteered."""
        states, latent = (x[:, : self.commit].flatten(0, 1) for x in (hidden[:, 0], evidence(z, gamma)))
        return self.denoiser.logits(states, latent, self.denoiser.geometry.table())

    def _tokens(self, hidden: Tensor, z: Tensor, gamma: Tensor, chooser: Chooser, uniform: Tensor) -> Tensor:
        logits = self.readout_logits(hidden, z, gamma)
        return unless_not_finite(chooser.choose(logits, uniform.flatten()), logits).view_as(uniform)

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
