"""Figures that describe the geometry. Tokens count by their use, or those that never occur would hide a collapse."""

import torch
from torch import Tensor

from lit_dlm.backbone.losses import map_chunks
from lit_dlm.evaluation.spectra import variance_shares_if_random
from lit_dlm.methods.sigma.denoiser import Geometry

NEIGHBOUR_QUERIES = 4096


@torch.no_grad()
def describe_geometry(geometry: Geometry, use: Tensor) -> dict[str, float]:
    """`use` [V] is how often each token occurs."""
    gamma_0, gamma_1 = geometry.schedule.endpoints.tolist()
    times = (0.1, 0.25, 0.5, 0.75, 0.9)
    shape = geometry.schedule(torch.tensor(times)).shape.tolist()
    return {
        "gamma_0": gamma_0,
        "gamma_1": gamma_1,
        **{f"schedule_shape_at_{t}": f for t, f in zip(times, shape, strict=True)},
        **describe_embeddings(geometry.table().cpu()[use > 0], use[use > 0]),
    }


def describe_embeddings(table: Tensor, use: Tensor) -> dict[str, float]:
    """Nothing for a single token."""
    if len(table) < 2:
        return {}
    distances = nearest_neighbour_distances(table, use)
    return {
        "effective_dimension": effective_dimension(table, use),
        "effective_dimension_if_random": float(1 / variance_shares_if_random(use, table.shape[1]).square().sum()),
        "neighbour_distance_median": float(distances.median()),
        "neighbour_distance_min": float(distances.min()),
    }


def effective_dimension(table: Tensor, use: Tensor | None = None) -> float:
    """(Σ λ)² / Σ λ² over the principal variances: k if the points spread evenly over k dimensions."""
    covariance = table.double().T.cov(correction=0, fweights=use)
    return float(covariance.trace() ** 2 / covariance.square().sum())


def nearest_neighbour_distances(table: Tensor, use: Tensor | None = None) -> Tensor:
    """From at most `NEIGHBOUR_QUERIES` rows to the nearest of all others. Each row is taken as often as its `use`."""

    def of_chunk(rows: Tensor) -> Tensor:
        nearest = (table[rows] @ table.T).scatter(1, rows[:, None], -torch.inf).argmax(-1)
        return (table[rows] - table[nearest]).norm(dim=-1)

    rows = torch.arange(len(table)) if use is None else torch.repeat_interleave(use)
    return map_chunks(of_chunk, rows[:: -(-len(rows) // NEIGHBOUR_QUERIES)], width=len(table))
