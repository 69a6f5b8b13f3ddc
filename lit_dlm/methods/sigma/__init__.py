"""Continuous block diffusion, after Sigma (arXiv 2610.02665, version 1)."""

from lit_dlm.methods.sigma.module import SigmaContinuous
from lit_dlm.methods.sigma.samplers import DiffusionSampler, SpeculativeSampler
from lit_dlm.methods.sigma.solvers import DDIM, DDPM, DEIS, DPMSolver, Renoise, Solver
from lit_dlm.methods.sigma.susreg import SUSReg

__all__ = [
    "DDIM",
    "DDPM",
    "DEIS",
    "DPMSolver",
    "DiffusionSampler",
    "Renoise",
    "SUSReg",
    "SigmaContinuous",
    "Solver",
    "SpeculativeSampler",
]
