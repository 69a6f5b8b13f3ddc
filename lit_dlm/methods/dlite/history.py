"""Attention over a window of history: in training for all rounds of a batch, in decoding from a bounded cache."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from lit_dlm.backbone.cache import KVCache
from lit_dlm.backbone.transfer import upload
from lit_dlm.methods.dlite.layers import Attend
from lit_dlm.methods.dlite.network import DraftNetwork
from lit_dlm_kernels import Backend, Spans, span_attention


def history_in_batch(
    network: DraftNetwork, features: Tensor, positions: Tensor, anchors: Tensor, backend: Backend
) -> list[Attend]:
    """The keys are the batch's N positions, and then each round's own. `anchors` [A] are indices among the N."""
    queries = len(network.placeholders) + 1
    own = network.slot_count + queries
    start, end = network.visible_history(positions[anchors], network.window)
    origin = anchors - positions[anchors]
    first = positions.shape[0] + own * torch.arange(anchors.shape[0], device=anchors.device)
    ranges = torch.stack([origin + start, origin + end, first, first + own], dim=-1).repeat_interleave(queries, dim=0)
    spans = Spans(ranges[None], positions.shape[0] + own * anchors.shape[0])

    def attend(past: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        flat = [q.flatten(0, 1), torch.cat([past[0], k.flatten(0, 1)]), torch.cat([past[1], v.flatten(0, 1)])]
        q_row, k_row, v_row = (x.transpose(0, 1)[None] for x in flat)
        return span_attention(q_row, k_row, v_row, spans, backend=backend)[0].transpose(0, 1).reshape_as(q)

    return [partial(attend, past) for past in network.history(features, positions)]


class HistoryCache:
    """The draft's keys for each slot's last `window` positions.

    It is linear, with room for two windows, and is compacted when full: a ring would need a third range.
    """

    def __init__(self, network: DraftNetwork, window: int, backend: Backend) -> None:
        self.network, self.backend, self.window = network, backend, window
        self.own = network.slot_count + len(network.placeholders) + 1
        self.cache = KVCache(0, 0)
        self.first: dict[int, int] = {}  # by slot, the position that is stored at index 0

    def fit_to(self, target: KVCache) -> None:
        if self.cache.slots != target.slots:
            self.cache = KVCache(target.slots, 0)
        self.cache.reserve(min(2 * self.window, target.capacity) + self.own)

    def reuse(self, slot: int, common: int, prompt_length: int) -> int:
        """How much of a common prefix need not be read again: the window must not have a gap."""
        needed = max(0, prompt_length - self.window)
        if common <= needed or self.first[slot] > needed:
            self.first[slot] = needed
            return min(common, needed)
        return common

    def append(self, slots: Sequence[int], spans: Sequence[range], features: Tensor) -> None:
        """Store features [N, layers, H], which are those of each slot's span of positions in turn."""
        table, seen = [], 0
        for slot, span in zip(slots, spans, strict=True):
            if span.stop - self.first[slot] > self.cache.capacity - self.own:
                self._compact(slot, span.stop - self.window)
            wanted = range(max(span.start, self.first[slot]), span.stop)
            seen += len(span)
            table += [(slot, position - self.first[slot], position, seen + position - span.stop) for position in wanted]
        if table:
            slot_index, index, position, source = upload(torch.tensor(table), features.device).T
            for layer, (k, v) in enumerate(self.network.history(features[source], position)):
                self.cache.write(layer, slot_index, index, k, v)

    def plan(self, slots: Sequence[int], anchors: Sequence[int]) -> Tensor:
        """[R, 6]: each round's slot, its anchor's position, and its ranges. Its own keys go after its history."""
        first, position = torch.tensor([self.first[slot] for slot in slots]), torch.tensor(anchors)
        visible = self.network.visible_history(position, self.window)
        ranges = torch.stack([*visible, position, position + self.own], dim=-1)
        return torch.column_stack([torch.tensor(slots), position, ranges - first[:, None]])

    def attends(self, plan: Tensor, *, may_read_values: bool) -> list[Attend]:
        slots, ranges = plan[:, 0], plan[:, 2:]
        length = int(ranges.max()) if may_read_values else self.cache.layers[0][0].shape[2]
        index = (ranges[:, 2:3] + torch.arange(self.own, device=plan.device)).flatten()

        def by_slot(rows: Tensor) -> Tensor:
            """The queries go to the cache, as choosing among its slots would copy their keys."""
            return rows.new_zeros(self.cache.slots, *rows.shape[1:]).index_put((slots,), rows)

        spans = Spans(by_slot(ranges)[:, None].expand(-1, len(self.network.placeholders) + 1, -1), length)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            stored = self.cache.write(layer, slots.repeat_interleave(self.own), index, k.flatten(0, 1), v.flatten(0, 1))
            keys, values = (x[:, :, :length] for x in stored)
            out = span_attention(by_slot(q).transpose(1, 2), keys, values, spans, backend=self.backend)
            return out.transpose(1, 2)[slots]

        return [partial(attend, layer) for layer in range(len(self.network.layers))]

    def _compact(self, slot: int, first: int) -> None:
        shift = first - self.first[slot]
        for stored in chain.from_iterable(self.cache.layers.values()):
            stored[slot] = stored[slot].roll(-shift, dims=1)
        self.first[slot] = first
