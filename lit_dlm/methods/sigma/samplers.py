"""The settings of Sigma's diffusion and self-speculation. A plain `Sampler` decodes it autoregressively."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from lit_dlm.engine.sampler import Sampler
from lit_dlm.errors import require
from lit_dlm.methods.sigma.solvers import DDIM, Solver
from lit_dlm.storage.settings import SAVED_IF_CHANGED


@dataclass(frozen=True)
class WindowSampler(Sampler):
    """Decodes a block of latents at a time. Temperature, top-k and top-p apply to its readout.

    Args:
        commit: Keep only this many of a block's tokens, and draw the rest again. By default all.
    """

    commit: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.commit is None or self.commit >= 1, f"commit must be at least 1, not {self.commit}.")


@dataclass(frozen=True)
class DiffusionSampler(WindowSampler):
    """Denoises each block in `steps` passes, and reads it out in one more.

    Args:
        steps: N.
        solver: DDIM, DDPM, DPMSolver or DEIS, or Renoise for a distilled model.
        grid: Steps that are even in `gamma`, or in the time of the `learned` schedule.
        guidance: w. At 1 there is no second branch.
        score_temperature: τ.
        self_conditioning: Feed each pass the estimate of the one before, if the model was trained to take it.
        guide_in: An ablation: mix the branches' `logits` in place of their `embeddings`.
        guide_against: An ablation: a second branch that keeps the prefix, and has only `no_self_conditioning`.
        logit_temperature: An ablation: divide the logits by this before their mean embedding is taken.
    """

    steps: int = 16
    solver: Solver = DDIM()
    grid: Literal["gamma", "learned"] = "gamma"
    guidance: float = 3.0
    score_temperature: float = 0.4
    self_conditioning: bool = True
    guide_in: Literal["embeddings", "logits"] = "embeddings"
    guide_against: Literal["no_prefix", "no_self_conditioning"] = "no_prefix"
    logit_temperature: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 1, f"steps must be at least 1, not {self.steps}.")
        require(isinstance(self.solver, Solver), f"solver must be a Solver such as DDIM(), not {self.solver!r}.")
        require(0 <= self.guidance < math.inf, f"guidance must be finite and 0 or more, not {self.guidance}.")
        for name in ("score_temperature", "logit_temperature"):
            require(getattr(self, name) > 0, f"{name} must be positive, not {getattr(self, name)}.")
        for name, choices in (
            ("grid", ("gamma", "learned")),
            ("guide_in", ("embeddings", "logits")),
            ("guide_against", ("no_prefix", "no_self_conditioning")),
        ):
            require(
                getattr(self, name) in choices, f"{name} must be {' or '.join(choices)}, not {getattr(self, name)}."
            )

    def trade_off(self) -> dict[str, list[Any]]:
        return {"steps": [2, 4, 8, 16, 32]}


@dataclass(frozen=True)
class SpeculativeSampler(Sampler):
    """A few DDIM passes draft a block and the causal stream verifies it, so the output is a plain `Sampler`'s.

    Its settings have names of their own, so that it inherits none of a `DiffusionSampler` that it replaces.

    Args:
        draft_steps: Denoising passes in a round. The last one drafts, and there is no readout.
        draft_guidance: w, for all but the last.
        draft_score_temperature: τ, likewise.
        one_pass: Draft the next round in the pass that verifies this one, which then has B (B + 1) tokens a row.
    """

    draft_steps: int = 1
    draft_guidance: float = 1.0
    draft_score_temperature: float = 1.0
    one_pass: bool = field(default=False, metadata=SAVED_IF_CHANGED)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.as_diffusion()
        require(not self.one_pass or self.draft_steps == 1, f"one_pass needs draft_steps 1, not {self.draft_steps}.")

    def as_diffusion(self) -> DiffusionSampler:
        return DiffusionSampler(
            **vars(self.plain()),
            steps=self.draft_steps,
            guidance=self.draft_guidance,
            score_temperature=self.draft_score_temperature,
        )
