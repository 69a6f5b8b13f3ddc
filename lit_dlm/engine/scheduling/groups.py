"""Rows that one stepper moves on together, with their slots and their prefix cache."""

import heapq
from collections.abc import Sequence

import torch

from lit_dlm.backbone.kv.paged import PagedCache
from lit_dlm.backbone.kv.pages import PagePool, pages_for
from lit_dlm.engine.row import Row
from lit_dlm.engine.scheduling.prefix_cache import PrefixCache, common_length
from lit_dlm.engine.stepping.lasting import LastingStepper
from lit_dlm.engine.stepping.stepper import Stepper

PREFILL_CHUNK = 512  # tokens of one row in a pass
SHARED_RUN = 16  # a row waits for another's prefill if their next so many tokens are the same
KEPT_GROUPS = 8  # of a model. Each has its graphs


class Group:
    """Keys are shared only within a group: another stepper or decoder may have written others for the same tokens."""

    def __init__(self, stepper: Stepper, pool: PagePool) -> None:
        self.stepper, sampler = stepper, stepper.sampler
        self.decoder = stepper.backbone.decoder("plain" if sampler.compile else "int8" if sampler.int8 else "packed")
        self.prefill_decoder = self.decoder.for_prefill()
        self.cache = PagedCache(pool, slots=0, clears_pages=not self.decoder.reads_pages_in_place)
        self._prefixes = PrefixCache(pool, stepper.granularity)
        self._free_slots, self._slots_used = list[int](), 0
        self._started: set[Row] = set()  # those that have taken what the prefix cache had for them
        self._is_lasting = isinstance(stepper, LastingStepper)
        # Any other stepper may keep state by slot, and so can only reuse what that slot last held. A cache that turns
        # dense loses those keys, so the entries are by slot and by whether it is.
        self._held: dict[tuple[int, bool], list[int]] = {}
        #: The highest limit of any row so far.
        self.longest = 0
        stepper.launch.bind(self.cache, self.decoder)
        if isinstance(stepper, LastingStepper):
            stepper.use(self.decoder, self.cache)

    def take_slot(self, batch_size: int) -> int:
        if not self._free_slots:
            self._free_slots, self._slots_used = [self._slots_used], self._slots_used + 1
        self.cache.slots = max(self.cache.slots, batch_size, self._slots_used)
        return heapq.heappop(self._free_slots)

    def release(self, row: Row, *, keeps_keys: bool) -> None:
        if keeps_keys and row in self._started and (row.finish_reason or self._is_lasting):
            self._offer_keys(row)
        self._started.discard(row)
        self.cache.release(row.slot)
        heapq.heappush(self._free_slots, row.slot)

    def forget_prefixes(self) -> None:
        """Their pages stay idle until they are evicted."""
        self._prefixes = PrefixCache(self.cache.pool, self.stepper.granularity)

    def pages_needed(self, length: int, limit: int) -> int:
        """By a row of `length` tokens until its next step has ended. One more is for a copy of a shared page."""
        return 1 + pages_for((length if self._is_lasting else limit) + self.stepper.scratch)

    @torch.inference_mode()
    def prefill(self, rows: Sequence[Row], budget: int) -> int:
        """Read chunks of these prompts, the oldest first, until about `budget` tokens are spent. Returns the rest."""
        while budget > 0 and (stops := self._next_chunks(rows, budget)):
            read = sorted(stops, key=lambda row: row.slot)
            budget -= sum(stop - row.cached for row, stop in stops.items())
            with self.stepper.backbone.inference(self.prefill_decoder):
                self.stepper.prefill(self.cache, read, [stops[row] for row in read])
            for row in read if self._is_lasting else ():
                self._offer_keys(row)
        return budget

    def is_prefilled(self, row: Row) -> bool:
        return row in self._started and row.cached >= self.stepper.prefill_length(row)

    def step(self, rows: Sequence[Row], batch_size: int) -> None:
        self.stepper.launch.batch_size = batch_size
        with self.stepper.backbone.inference(self.decoder):
            self.stepper.step(self.cache, sorted(rows, key=lambda row: row.slot))

    def _next_chunks(self, rows: Sequence[Row], budget: int) -> dict[Row, int]:
        """The rows of the next pass, and where each stops."""
        size, in_chunks = self.stepper.granularity, self.stepper.prefills_in_chunks
        chunk, run = max(1, PREFILL_CHUNK // size) * size, -(-SHARED_RUN // size) * size
        stops, being_read = dict[Row, int](), set[tuple[int, ...]]()
        for row in rows:
            if row not in self._started:
                # The last token is always read again, because its output was not kept.
                common, pages = self._prefixes.match(row.tokens[:-1])
                wanted = common - common % size + run
                if wanted < row.prompt_length and tuple(row.tokens[:wanted]) in being_read:
                    continue
                self._start(row, common, pages)
            if row.cached >= (end := self.stepper.prefill_length(row)):
                continue
            stop = min(row.cached + chunk, end) if in_chunks else end
            if stops and stop - row.cached > budget:
                break
            stops[row], budget = stop, budget - (stop - row.cached)
            if self._is_lasting and in_chunks and row.cached + run <= stop:
                being_read.add(tuple(row.tokens[: row.cached + run]))
        return stops

    def _start(self, row: Row, common: int, pages: list[int]) -> None:
        cache = self.cache
        cache.reserve(self.longest + self.stepper.scratch)
        if not self._is_lasting:
            held = common_length(self._held.pop((row.slot, cache.is_dense), []), row.tokens[:-1])
            common = held if cache.is_dense else min(common, held)
        row.reuse(self.stepper.reuse(row.slot, common, row.prompt_length))
        cache.pages[row.slot] = [] if cache.is_dense else self._prefixes.share(pages, row.cached)
        self._started.add(row)

    def _offer_keys(self, row: Row) -> None:
        length = self.stepper.reusable_length(row)
        tokens = row.tokens[: min(length, row.cached) if self._is_lasting else length]
        self._prefixes.add(tokens, self.cache.pages[row.slot])
        if not self._is_lasting:
            self._held[row.slot, self.cache.is_dense] = tokens


class Groups:
    """The groups that were used last, by their steppers' signatures."""

    def __init__(self, pool: PagePool) -> None:
        self._pool, self._kept = pool, list[tuple[object, Group]]()

    def touch(self, group: Group) -> None:
        """Count it as the last that was used."""
        self._kept = sorted(self._kept, key=lambda kept: kept[1] is not group)

    def of(self, stepper: Stepper) -> Group:
        """The group of a stepper that can stand in for this one, or else a new one."""
        signature = stepper.signature() if isinstance(stepper, LastingStepper) else None
        if signature is None:
            return Group(stepper, self._pool)
        group = next((group for other, group in self._kept if other == signature), None) or Group(stepper, self._pool)
        others = [kept for kept in self._kept if kept[1] is not group]
        self._kept = [(signature, group), *others[: KEPT_GROUPS - 1]]
        return group
