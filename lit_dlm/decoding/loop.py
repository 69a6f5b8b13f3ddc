"""The loop: admit prompts to free slots, prefill them, step all rows, hand back what has finished."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import takewhile

from lit_dlm.backbone.cache import KVCache
from lit_dlm.backbone.model import Weights
from lit_dlm.data.codec import Codec
from lit_dlm.decoding.results import Generation
from lit_dlm.decoding.row import Request, Row
from lit_dlm.decoding.stepper import Stepper
from lit_dlm.errors import explain_out_of_memory, require

PREFILL_CHUNK = 512  # tokens of one row in a pass
PREFILL_PASS = 2048  # tokens of all rows in a pass


class Loop:
    """Decodes up to `batch_size` rows at once. A slot keeps its keys, so the next prompt in it, in this call
    of `run` or a later one, skips the prefix that it has in common with them."""

    def __init__(self, stepper: Stepper, codec: Codec, batch_size: int) -> None:
        require(batch_size >= 1, f"batch_size must be at least 1, not {batch_size}.")
        self.stepper, self.codec = stepper, codec
        self.cache = KVCache(batch_size, capacity=0)
        self._held: list[list[int]] = [[] for _ in range(batch_size)]  # the tokens behind each idle slot's keys
        self._weights_version = stepper.backbone.weights_version()

    def run(self, requests: Sequence[Request]) -> Iterator[Generation]:
        """Answers in the order of the requests, each as soon as it and all before it have finished."""
        self._check(requests)
        waiting, running, unreported = deque(requests), dict[int, Row](), deque[Row]()
        capacity = max((self._limit(request) for request in requests), default=0) + self.stepper.scratch
        sampler = self.stepper.sampler
        weights: Weights = "plain" if sampler.compile else "int8" if sampler.int8 else "packed"
        while waiting or unreported:
            # Left before each yield, or the caller's own code would run in inference mode.
            with (
                self.stepper.backbone.inference(weights),
                explain_out_of_memory("decoding", "batch_size or max_new_tokens"),
            ):
                self.stepper.launch.bind(self.cache, capacity)
                while not (unreported and unreported[0].finish_reason):
                    admitted = self._admit(waiting, running)
                    unreported.extend(admitted)
                    if admitted:
                        self._prefill(admitted)
                    else:
                        self.stepper.step(self.cache, [running[slot] for slot in sorted(running)])
                    for row in running.values():
                        if row.watcher:
                            row.show(() if row.finish_reason else self.stepper.ahead(row))
                    self._release(running)
            while unreported and unreported[0].finish_reason:
                yield unreported.popleft().result()

    def _check(self, requests: Sequence[Request]) -> None:
        backbone = self.stepper.backbone
        for index, token_ids in enumerate(request.token_ids for request in requests):
            require(
                len(token_ids) < backbone.context_length,
                f"Prompt {index} has {len(token_ids)} tokens, which leaves no room for an answer in the model's "
                f"context of {backbone.context_length}.",
            )
            backbone.check_token_ids(token_ids, f"Prompt {index}")
        if self._weights_version != (version := backbone.weights_version()):
            self.cache, self._weights_version = KVCache(self.cache.slots, capacity=0), version
            self._held = [[] for _ in self._held]

    def _limit(self, request: Request) -> int:
        wanted = len(request.token_ids) + self.stepper.sampler.max_new_tokens
        return min(wanted, self.stepper.backbone.context_length)

    def _admit(self, waiting: deque[Request], running: dict[int, Row]) -> list[Row]:
        admitted = []
        for slot in range(self.cache.slots):
            if waiting and slot not in running:
                request = waiting.popleft()
                # The last token is always read again, because its output was not kept.
                common = _common_length(self._held[slot], request.token_ids[:-1])
                self._held[slot] = []
                running[slot] = Row(
                    request,
                    slot=slot,
                    reused=self.stepper.reuse(slot, common, len(request.token_ids)),
                    limit=self._limit(request),
                    sampler=self.stepper.sampler,
                    codec=self.codec,
                )
                admitted.append(running[slot])
        return admitted

    def _prefill(self, rows: list[Row]) -> None:
        chunk = max(1, PREFILL_CHUNK // self.stepper.granularity) * self.stepper.granularity
        while behind := [row for row in rows if row.cached < self.stepper.prefill_length(row)]:
            together: list[Row] = []
            stops, width = [], 0
            for row in behind:
                stop = min(row.cached + chunk, self.stepper.prefill_length(row))
                width += stop - row.cached
                # Attention would pay for the slots in a gap too.
                if together and (width > PREFILL_PASS or row.slot != together[-1].slot + 1):
                    break
                together.append(row)
                stops.append(stop)
            self.stepper.prefill(self.cache, together, stops)

    def _release(self, running: dict[int, Row]) -> None:
        for row in [row for row in running.values() if row.finish_reason]:
            self._held[row.slot] = row.tokens[: self.stepper.reusable_length(row)]
            del running[row.slot]


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, (a == b for a, b in zip(first, second, strict=False))))
