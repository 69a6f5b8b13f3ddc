"""The student's decoding step: one pass for each segment, and one to read out."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_dlm.backbone.model import Backbone
from lit_dlm.methods.pdd.heads import ResidualHeads, roll_out
from lit_dlm.methods.sigma.denoiser import Denoiser
from lit_dlm.methods.sigma.samplers import WindowSampler
from lit_dlm.methods.sigma.schedule import alpha
from lit_dlm.methods.sigma.solvers import Noise
from lit_dlm.methods.sigma.steppers.window_stepper import Read, Walk, WindowStepper


@dataclass(frozen=True)
class StudentSampler(WindowSampler):
    """Decodes with the steps, guidance and score temperature that the student was distilled for."""


class StudentStepper(WindowStepper):
    def __init__(
        self,
        backbone: Backbone,
        sampler: StudentSampler,
        denoiser: Denoiser,
        block_size: int,
        heads: ResidualHeads,
        score_temperature: float,
    ) -> None:
        segments, nodes = heads.first.shape[:2]
        super().__init__(backbone, sampler, denoiser, block_size, denoiser.geometry.schedule.grid(segments))
        self.heads, self.score_temperature = heads, score_temperature
        self.interval = (self.grid[0] - self.grid[1]) / nodes
        self.segments = torch.arange(segments, device=self.grid.device)  # as tensors, one compiled pass serves them all

    def made_from(self) -> Any:
        return super().made_from(), self.heads, self.score_temperature

    def denoise(self, read: Read, noise: Noise) -> Walk[tuple[Tensor, None]]:
        z = noise()
        for segment in range(self.solver_steps):
            z = alpha(self.grid[segment + 1]) * read(segment, z, None, self._cross, self.segments[segment])
            yield z
        return z, None

    def _cross(self, hidden: Tensor, z: Tensor, gamma: Tensor, segment: Tensor) -> Tensor:
        """y at the segment's end."""
        estimates = self.heads(segment, hidden[:, 0], self.denoiser.mean(hidden[:, 0], z, gamma))
        return roll_out(z / alpha(gamma), estimates, self.interval, self.score_temperature)[:, -1]
