"""The settings of speculative decoding."""

from dataclasses import dataclass, field

from lit_dlm.engine.sampler import Sampler
from lit_dlm.errors import require
from lit_dlm.methods.dlite.network import History
from lit_dlm.storage.settings import SAVED_IF_CHANGED

MOST_NODES = 256


@dataclass(frozen=True)
class DraftSampler(Sampler):
    """Speculative decoding. Greedy output is the target's own, and samples have the target's distribution.

    Args:
        draft_length: The most tokens to draft in a round. By default all that the drafter was trained for.
        adaptive: Choose each round's length from measured times and recent acceptance, down to none.
            While a row samples with `seed`, rounds have the full length, so that the seed fixes its answer.
        prompt_match: When the last so many tokens have occurred before, draft what followed them. 0 is off.
            With `tree` or `min_confidence` it is the least length, and the longest match is taken.
        history: W, the positions before the anchor that the drafter sees, or `all`. By default as in training.
        tree: Verify a tree of up to so many nodes, of the drafter's likeliest paths and a prompt match together.
            0 is a chain. With `adaptive`, each round's size is chosen, down to a chain and to none.
        min_confidence: Verify only the drafts that are at least this likely to be reached and accepted.
    """

    draft_length: int | None = None
    adaptive: bool = False
    prompt_match: int = 0
    history: History | None = None
    tree: int = field(default=0, metadata=SAVED_IF_CHANGED)
    min_confidence: float = field(default=0.0, metadata=SAVED_IF_CHANGED)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.draft_length is None or self.draft_length >= 1, "sampler.draft_length must be at least 1.")
        require(self.prompt_match >= 0, f"prompt_match must be 0 (off) or more, not {self.prompt_match}.")
        require(
            self.history in (None, "all") or (isinstance(self.history, int) and self.history >= 0),
            f"sampler.history must be 0 or more, or all, not {self.history}.",
        )
        require(0 <= self.tree <= MOST_NODES, f"sampler.tree must be from 0 (off) to {MOST_NODES}, not {self.tree}.")
        require(0 <= self.min_confidence <= 1, f"min_confidence must be from 0 to 1, not {self.min_confidence}.")
