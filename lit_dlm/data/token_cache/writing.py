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
from itertools import chain

from tqdm import tqdm

from lit_dlm.data.chat.codec import Codec
from lit_dlm.data.readers.options import ReadOptions
from lit_dlm.data.readers.sources import Source
from lit_dlm.data.token_cache.chunks import read_chunks
from lit_dlm.data.token_cache.corpus import Corpus
from lit_dlm.data.token_cache.pieces import TokenRow, held_out, without
from lit_dlm.data.token_cache.shards import write_shard
from lit_dlm.data.token_cache.tokenising import Lengths, Tokenised, tokenise
from lit_dlm.data.token_cache.workers import map_in_order
from lit_dlm.errors import require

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
    as_first_released: bool = False


def extend(corpus: Corpus, recipe: Recipe, tokens: float, workers: int) -> None:
    """Write shards until they hold this many tokens, or the source ends. The caller holds the folder's lock."""
    name, total = recipe.source.name, None if math.isinf(tokens) else tokens
    work = partial(tokenise, codec=recipe.codec, lengths=recipe.lengths, fields=recipe.options.fields)
    chunks = read_chunks(recipe.source, recipe.options.text_field, corpus.position, corpus.folder)
    # disable=None hides the bar when the output is no terminal.
    bar = tqdm(
        desc=name, total=total, initial=corpus.tokens, unit=" tokens", unit_scale=True, leave=False, disable=None
    )
    with bar, closing(chunks), closing(map_in_order(work, chunks, workers)) as results:
        while not corpus.covers(tokens):
            _add_shard(corpus, recipe, _next_rows(corpus, recipe, results, bar))
            require(recipe.source.digest() == recipe.content, f"{name} changed while it was read; run again")
            corpus.write_manifest()
            if bar.disable and not corpus.covers(tokens):
                log.info(f"{name}: {corpus.tokens:,} tokens so far.")


def _next_rows(corpus: Corpus, recipe: Recipe, results: Iterator[Tokenised], bar: tqdm) -> Iterator[TokenRow]:
    """Those of one shard. The corpus's report and position move on with them."""
    missing = min(max(corpus.tokens // 16, SMALLEST_SHARD), LARGEST_SHARD)
    for rows, report, end in results:
        corpus.report.add(report)
        corpus.position = end
        bar.update(tokens := sum(piece.length for row in rows for piece in row))
        yield from rows
        if (missing := missing - tokens) <= 0:
            break
    else:
        corpus.complete = True
    corpus.report.check(recipe.source.name, recipe.lengths, whole_source=corpus.complete)


def _add_shard(corpus: Corpus, recipe: Recipe, rows: Iterable[TokenRow]) -> None:
    report, window = corpus.report, recipe.lengths.window
    if recipe.hold_out and corpus.held_out is None:
        # From the first shard alone, so that the choice is the same however much of the source is read.
        held = held_out(rows := list(rows), recipe.hold_out)
        corpus.held_out = write_shard(corpus.folder / "held_out.tokens", held, window)
        corpus.held_digests = [piece.digest for row in held for piece in row]
        report.copies -= len(corpus.held_digests)  # They are about to be counted as repeating themselves.
    digests = set(corpus.held_digests)

    def without_copies(row: TokenRow) -> list[TokenRow]:
        kept = without(row, digests)
        report.copies += len(row) - sum(map(len, kept))
        return kept

    path = corpus.folder / f"{len(corpus.shards):06}.tokens"
    if shard := write_shard(path, chain.from_iterable(map(without_copies, rows)), window):
        corpus.shards.append(shard)
    require(
        corpus.shards or not corpus.complete,
        f"{recipe.source.name} has too few distinct rows to hold one out; add rows or give --data.val",
    )
