"""Streaming a source into shards.

One process reads and writes, in order, and workers only tokenise. Where a shard ends depends on the rows alone.
So the bytes are the same for any number of workers, and however often the work is killed or extended.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from tqdm import tqdm

from lit_dlm.data.chat.codec import Codec
from lit_dlm.data.readers.options import ReadOptions
from lit_dlm.data.readers.sources import Source
from lit_dlm.data.token_cache.chunks import SourceChangedError, read_chunks
from lit_dlm.data.token_cache.corpus import Corpus
from lit_dlm.data.token_cache.pieces import Pieces
from lit_dlm.data.token_cache.shards import write_shard
from lit_dlm.data.token_cache.tokenising import Lengths, Tokenised, tokenise
from lit_dlm.data.token_cache.workers import map_in_order
from lit_dlm.errors import UserError, require

log = logging.getLogger(__name__)

# A shard is a sixteenth of all before it, within these limits: a small budget reads little, a large one has few files.
SMALLEST_SHARD = 1 << 22
LARGEST_SHARD = 1 << 26


@dataclass(frozen=True)
class Recipe:
    """All that decides a source's shards."""

    source: Source
    content: str  # the source's digest
    options: ReadOptions
    codec: Codec
    lengths: Lengths
    hold_out: int  # the most rows; 0 for none


def extend(corpus: Corpus, recipe: Recipe, tokens: float, workers: int) -> None:
    """Write shards until they hold this many tokens, or the source ends. The caller holds the folder's lock."""
    name = recipe.source.name
    work = partial(tokenise, codec=recipe.codec, lengths=recipe.lengths, fields=recipe.options.fields)
    total = None if math.isinf(tokens) else tokens
    try:
        with (
            closing(read_chunks(recipe.source, recipe.options.text_field, corpus.position)) as chunks,
            closing(map_in_order(work, chunks, workers)) as results,
            # disable=None hides the bar when the output is no terminal.
            tqdm(
                desc=name,
                total=total,
                initial=corpus.tokens,
                unit=" tokens",
                unit_scale=True,
                leave=False,
                disable=None,
            ) as bar,
        ):
            while not corpus.covers(tokens):
                _add_shard(corpus, recipe, _next_pieces(corpus, recipe, results, bar))
                require(recipe.source.digest() == recipe.content, f"{name} changed while it was read; run again")
                corpus.write_manifest()
                if bar.disable and not corpus.covers(tokens):
                    log.info(f"{name}: {corpus.tokens:,} tokens so far.")
    except SourceChangedError:
        raise UserError(f"{name} has changed since its first shards were written; delete {corpus.folder}") from None


def _next_pieces(corpus: Corpus, recipe: Recipe, results: Iterator[Tokenised], bar: tqdm) -> Iterator[Pieces]:
    """Those of one shard. The corpus's report and position move on with them."""
    missing = min(max(corpus.tokens // 16, SMALLEST_SHARD), LARGEST_SHARD)
    for pieces, report, end in results:
        corpus.report.add(report)
        corpus.position = end
        bar.update(len(pieces.token_ids))
        yield pieces
        if (missing := missing - len(pieces.token_ids)) <= 0:
            break
    else:
        corpus.complete = True
    corpus.report.check(recipe.source.name, recipe.lengths, whole_source=corpus.complete)


def _add_shard(corpus: Corpus, recipe: Recipe, parts: Iterable[Pieces]) -> None:
    def without_copies(pieces: Pieces) -> Pieces:
        kept = pieces.without(corpus.held_digests)
        corpus.report.copies += len(pieces.lengths) - len(kept.lengths)
        return kept

    if recipe.hold_out and corpus.held_out is None:
        # From the first shard alone, so that the choice is the same however much of the source is read.
        parts = [first := Pieces.joined(list(parts))]
        held = first.held_out(recipe.hold_out)
        corpus.held_out = write_shard(corpus.folder / "held_out.tokens", [held], recipe.lengths.window)
        corpus.held_digests = held.digests.tolist()
        corpus.report.copies -= len(held.lengths)  # They are about to be counted as repeating themselves.
    path = corpus.folder / f"{len(corpus.shards):06}.tokens"
    if shard := write_shard(path, map(without_copies, parts), recipe.lengths.window):
        corpus.shards.append(shard)
    require(
        corpus.shards or not corpus.complete,
        f"{recipe.source.name} has too few distinct rows to hold one out; add rows or give --data.val",
    )
