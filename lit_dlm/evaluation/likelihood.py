"""How likely a model finds the expected answers."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from lit_dlm import ranks
from lit_dlm.data.questions import Question
from lit_dlm.data.token_cache.long_text import encode_any_text
from lit_dlm.evaluation.metrics import Sums, add_up
from lit_dlm.seeds import derive_seed

log = logging.getLogger(__name__)

# Few for one example, but each example has draws of its own, and the figure is a mean over all.
BOUND_DRAWS = 8
AT_A_TIME = 16
#: All that scoring the expected answers can add to a test's figures.
MEASURES = ("loss", "bound", "perplexity", "perplexity_bound", "decode_order_loss")


def reference_losses(model: Any, questions: Sequence[Question], seed: int) -> Iterator[Sums]:
    """For each question, the nats and tokens of its reference after its prompt, as `loss` or, if the model
    estimates by draws, as `bound`, and the method's `answer_measures`. Nothing for a question that has no reference,
    or no room for it."""
    is_bound = "draws" in inspect.signature(model.log_likelihoods).parameters and not model.scores_exactly
    references = [encode_any_text(q.reference or "", model.codec, special_tokens=False) for q in questions]
    fits = [len(q.token_ids) + len(r) <= model.context_length for q, r in zip(questions, references, strict=True)]
    if not all(fits):
        log.warning(f"The perplexity leaves out {fits.count(False):,} answer(s) that do not fit the model's context.")

    def loss(place: int) -> Sums:
        options = {"draws": BOUND_DRAWS, "seed": derive_seed(seed, place)} if is_bound else {}
        [score] = model.score([questions[place].token_ids], [references[place]], **options)
        return {"bound" if is_bound else "loss": (-float(score), len(references[place]))}

    def losses(places: range) -> Iterator[Sums]:
        for first in range(0, len(places), AT_A_TIME):
            group = places[first : first + AT_A_TIME]
            scored = [place for place in group if references[place] and fits[place]]
            pairs = [questions[place].token_ids for place in scored], [references[place] for place in scored]
            further = dict(zip(scored, model.answer_measures(*pairs) if scored else (), strict=True))
            yield from (add_up([loss(place), further[place]]) if place in further else {} for place in group)

    return ranks.interleave(losses(range(ranks.rank(), len(questions), ranks.count())), AT_A_TIME)
