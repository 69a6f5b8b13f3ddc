"""Figures that describe the geometry."""

import torch
from torch import Tensor

from lit_dlm.backbone.losses import map_chunks
from lit_dlm.methods.sigma.denoiser import Geometry

NEIGHBOUR_QUERIES = 4096


@torch.no_grad()
def describe_geometry(geometry: Geometry) -> dict[str, float]:
    table = geometry.table().cpu()
    distances = nearest_neighbour_distances(table)
    gamma_0, gamma_1 = geometry.schedule.endpoints.tolist()
    times = (0.1, 0.25, 0.5, 0.75, 0.9)
    shape = geometry.schedule(torch.tensor(times)).shape.tolist()
    return {
        "gamma_0": gamma_0,
        "gamma_1": gamma_1,
        **{f"schedule_shape_at_{t}": f for t, f in zip(times, shape, strict=True)},
        "effective_dimension": effective_dimension(table),
        "neighbour_distance_median": float(distances.median()),
        "neighbour_distance_min": float(distances.min()),
    }


def effective_dimension(table: Tensor) -> float:
    """(Σ λ)² / Σ λ² over the principal variances: k if the points spread evenly over k dimensions."""
    covariance = table.double().T.cov()
    return float(covariance.trace() ** 2 / covariance.square().sum())


def nearest_neighbour_distances(table: Tensor) -> Tensor:
    """From evenly spaced rows, at most `NEIGHBOUR_QUERIES` of them, to the nearest of all others."""

    def of_chunk(rows: Tensor) -> Tensor:
        nearest = (table[rows] @ table.T).scatter(1, rows[:, None], -torch.inf).argmax(-1)
        return (table[rows] - table[nearest]).norm(dim=-1)

    stride = -(-len(table) // NEIGHBOUR_QUERIES)
    return map_chunks(of_chunk, torch.arange(0, len(table), stride), width=len(table))
