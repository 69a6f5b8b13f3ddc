"""Tokenised sources on disk: a folder of shards for each, named for all that went into it."""

import logging
import os
from dataclasses import asdict, replace
from itertools import accumulate
from pathlib import Path
from typing import get_args

from filelock import FileLock, Timeout

from lit_dlm.data.token_cache.corpus import Corpus
from lit_dlm.data.token_cache.tokenising import Overlong
from lit_dlm.data.token_cache.writing import Recipe, extend
from lit_dlm.digests import digest
from lit_dlm.errors import UserError

log = logging.getLogger(__name__)

# Raise this with any change to how plain text becomes tokens, to where shards end, or to the files' layout.
CACHE_VERSION = 4
# Raise this with any change to how chat rows become tokens. It leaves the far larger caches of plain text in use.
CHAT_VERSION = 2
# Tokens. Damage in a larger corpus is found when training comes to it.
CHECKED_AT_ONCE = 1 << 24


def cached_corpus(recipe: Recipe, tokens: float, cache_dir: str | None, workers: int) -> Corpus:
    """The leading shards that hold this many tokens, or all. What is cached needs no lock and no row of the source."""
    root = Path(cache_dir or os.environ.get("LIT_DLM_CACHE") or "~/.cache/lit_dlm").expanduser()
    try:
        corpus = _fill(_folder(root, recipe), recipe, tokens, workers)
    except OSError as error:
        raise UserError(
            f"the token cache in {root} cannot be written ({error.strerror or error}); "
            "set --data.cache_dir or LIT_DLM_CACHE to another folder"
        ) from error
    before = accumulate((shard.tokens for shard in corpus.shards), initial=0)
    shards = [shard for shard, count in zip(corpus.shards, before, strict=False) if count < tokens]
    for shard in filter(None, [*shards, corpus.held_out]):
        shard.check(whole=corpus.tokens <= CHECKED_AT_ONCE)
    return replace(corpus, shards=shards, complete=corpus.complete and shards == corpus.shards)


def _folder(root: Path, recipe: Recipe) -> Path:
    lengths = recipe.lengths
    key = [CACHE_VERSION, recipe.content, asdict(recipe.options), recipe.codec.fingerprint, recipe.hold_out]
    key += [lengths.max_length, lengths.window, *["turns apart"] * lengths.turns_apart]
    if recipe.codec.stop_token_ids and recipe.codec.end_of_text_id != recipe.codec.eos_token_id:
        key.append(recipe.codec.end_of_text_id)
    # `overlong` is for chat. Setting it for one source of a mixture must not tokenise the plain text again.
    names = {overlong: digest([*key, overlong], 32) for overlong in get_args(Overlong)}
    suffixes = ["", *(f"-{version}" for version in range(2, CHAT_VERSION + 1))]
    folders = (root / (name + suffix) for name in names.values() for suffix in suffixes)
    own = root / (names[lengths.overlong] + suffixes[0 if recipe.as_first_released else -1])
    return next((folder for folder in folders if Corpus.read(folder).report.plain_text), own)


def _fill(folder: Path, recipe: Recipe, tokens: float, workers: int) -> Corpus:
    """Of several processes, one does the work. The system frees its lock if it dies, and the next goes on."""
    announced = False
    # The holder may be after far more tokens than we are.
    while not (corpus := Corpus.read(folder)).covers(tokens):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(folder.with_suffix(".lock"), timeout=1):
                if not (corpus := Corpus.read(folder)).covers(tokens):
                    if corpus.shards:
                        log.info(f"{recipe.source.name}: going on after the {corpus.tokens:,} tokens in the cache.")
                    extend(corpus, recipe, tokens, workers)
        except Timeout:
            if not announced:
                log.info(f"{recipe.source.name}: waiting for another process that is tokenising it.")
            announced = True
    return corpus
