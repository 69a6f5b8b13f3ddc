"""Attention over a window of history: in training for all rounds of a batch, in decoding from the cache's pages."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lit_dlm.backbone.kv.paged import PagedCache
from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.transfer import int_tensor, upload
from lit_dlm.engine.row import Row
from lit_dlm.methods.dlite.layers import Attend
from lit_dlm.methods.dlite.network import DraftNetwork, pick_layers
from lit_dlm.methods.dlite.rounds import Windows
from lit_dlm_kernels import Backend, Spans, span_attention


def history_in_batch(network: DraftNetwork, features: Tensor, windows: Windows, backend: Backend) -> list[Attend]:
    """`features` are those that history reads. The keys are the windows', and then each round's own."""
    positions, indices, anchors = windows
    pasts = network.history(features, positions)
    if indices is not None:
        positions, pasts = positions[indices], [(k[indices], v[indices]) for k, v in pasts]
    own = network.slot_count + network.query_count
    start, end = network.visible_history(positions[anchors], network.window)
    origin = anchors - positions[anchors]
    first = positions.shape[0] + own * torch.arange(anchors.shape[0], device=anchors.device)
    ranges = torch.stack([origin + start, origin + end, first, first + own], dim=-1)
    keys = positions.shape[0] + own * anchors.shape[0]
    layers = _spans_by_layer(network, ranges, lambda seen: Spans(seen.flatten(0, 1)[None], keys))

    def attend(past: tuple[Tensor, Tensor], spans: Spans, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        flat = [q.flatten(0, 1), torch.cat([past[0], k.flatten(0, 1)]), torch.cat([past[1], v.flatten(0, 1)])]
        q_row, k_row, v_row = (x.transpose(0, 1)[None] for x in flat)
        return span_attention(q_row, k_row, v_row, spans, backend=backend)[0].transpose(0, 1).reshape_as(q)

    return [partial(attend, *layer) for layer in zip(pasts, layers, strict=True)]


def _spans_by_layer(network: DraftNetwork, ranges: Tensor, make: Callable[[Tensor], Spans]) -> list[Spans]:
    """`ranges` [A, 4] are each round's history and own keys, and `make` takes those of its queries, [A, Q, 4]."""

    def narrowed(window: int | None, is_causal: bool) -> Tensor:
        seen = ranges[:, None].expand(-1, network.query_count, -1)
        if window is None and not is_causal:
            return seen
        start, end, first, last = seen.unbind(-1)
        start = start if window is None else start.maximum(end - window)
        last = first + 1 + torch.arange(network.query_count, device=first.device) if is_causal else last
        return torch.stack([start, end, first, last], dim=-1)

    reaches = [network.reach(layer) for layer in range(len(network.layers))]
    spans = {reach: make(narrowed(*reach)) for reach in dict.fromkeys(reaches)}
    return [spans[reach] for reach in reaches]


class HistoryPlan(NamedTuple):
    """One draft's attention. A round's own keys go after its history, and are never kept."""

    anchors: Tensor  # [R] their positions
    table: Tensor  # [R, P] the pages from the window's first on
    ranges: Tensor  # [R, 4] within those
    places: Tensor  # [R, slots + queries] of the round's own keys
    length: int | None  # no range goes further. None if the draft is recorded, and must serve any length


class PagedHistory:
    """The draft's keys lie in the target's pages, as further layers. They are shared, swapped and freed with them."""

    def __init__(self, network: DraftNetwork, window: int, backend: Backend) -> None:
        self.network, self.backend, self.window = network, backend, window
        self.own = network.slot_count + network.query_count

    def store(self, cache: PagedCache, layout: Layout, tokens: Tensor, features: Tensor) -> None:
        """Keep the features [n, layers, H] of these `tokens` [n] of a pass."""
        places, positions = (upload(x[tokens], features.device) for x in (cache.places(layout), layout.positions))
        features = pick_layers(features, self.network.taps.history)
        for layer, (k, v) in enumerate(self.network.history(features, positions)):
            cache.store(("history", layer), places, k, v)

    def plan(self, cache: PagedCache, rows: Sequence[Row], *, static: bool) -> HistoryPlan:
        places = [cache.claim(row.slot, range(row.cached, row.cached + self.own)) for row in rows]
        anchors = int_tensor([row.cached for row in rows])
        start, end = self.network.visible_history(anchors, self.window)
        ranges, slots = torch.stack([start, end, anchors, anchors + self.own], dim=-1), [row.slot for row in rows]
        table, ranges, length = cache.window(slots, ranges, widest=self.window + self.own, static=static)
        return HistoryPlan(anchors, table, ranges, int_tensor(places), None if static else length)

    def attends(self, cache: PagedCache, plan: HistoryPlan) -> list[Attend]:
        length = plan.length or plan.table.shape[1] * cache.page_size
        layers = _spans_by_layer(self.network, plan.ranges, lambda seen: Spans(seen, length))

        def attend(layer: int, spans: Spans, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            cache.store(("history", layer), plan.places.flatten(), k.flatten(0, 1), v.flatten(0, 1))
            keys, values = cache.read(("history", layer), plan.table, plan.length)
            return span_attention(q.transpose(1, 2), keys, values, spans, backend=self.backend).transpose(1, 2)

        return [partial(attend, *layer) for layer in enumerate(layers)]
