"""How far from the embeddings' sphere does each of Sigma's solvers end? For configs/studies/solvers.yaml."""

import argparse
from dataclasses import dataclass, field
from itertools import product

import torch
from torch import Tensor

import lit_dlm
from lit_dlm.data.word_problems import generate
from lit_dlm.methods.sigma import DDIM, DEIS, DPMSolver, Solver
from lit_dlm.methods.sigma.solvers import Noise, Point


@dataclass(frozen=True, eq=False)
class Watched(Solver):
    """Takes another solver's steps, and keeps the norms of y at each noise level."""

    solver: Solver
    norms: dict[float, list[Tensor]] = field(default_factory=dict)

    def step(self, here: Point, gamma: float, before: Point | None, noise: Noise) -> Tensor:
        y = self.solver.step(here, gamma, before, noise)
        self.norms.setdefault(gamma, []).append(y.norm(dim=-1).flatten())
        return y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="runs/tiny-sigma", help="A run or model folder.")
    model = lit_dlm.load(parser.parse_args().model, device="cpu")
    questions = [row["question"] for row in generate("test")[:128]]
    for temperature, solver in product((1.0, 0.4), (DDIM(), DPMSolver(), DEIS())):
        watched = Watched(solver)
        model.generate(questions, batch_size=128, solver=watched, score_temperature=temperature, seed=0)
        distance = (torch.cat(watched.norms[min(watched.norms)]) - 1).abs().mean()
        print(f"score temperature {temperature}, {type(solver).__name__}: mean |‖y‖ − 1| is {distance:.3f}")


if __name__ == "__main__":
    main()
