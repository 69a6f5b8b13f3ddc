"""Drafts that copy from earlier in the text, as agents so often do."""

import math
from itertools import cycle, islice
from typing import NamedTuple

LONGEST_COUNTED = 32  # A longer match says little more.
Scores = dict[tuple[int, ...], float]  # the log of each path's chance to be accepted


class Match(NamedTuple):
    tokens: list[int]  # what followed
    length: int  # how many of the text's last tokens they followed


NO_MATCH = Match([], 0)


class MatchIndex:
    """Finds where a text's last tokens, at least `length` of them, were seen before. The text may only grow."""

    def __init__(self, length: int) -> None:
        self._length, self._text = length, ""  # a character for each token, which Python searches in C

    def continuation(self, tokens: list[int], most: int) -> list[int]:
        """What followed the text's last `length` tokens when they were last seen."""
        start = self._find(tokens, self._length, len(tokens) - 1)
        return tokens[start : start + most] if start else []

    def longest(self, tokens: list[int], most: int) -> Match:
        """The latest of the longest matches. One that runs into the text's end is a loop, and goes on as such."""
        start, length = len(tokens) - 1, self._length - 1
        while length < max(self._length, LONGEST_COUNTED) and (found := self._find(tokens, length + 1, start)):
            start, length = found, length + 1
        if length < self._length:
            return NO_MATCH
        return Match(list(islice(cycle(tokens[start : start + most]), most)), length)

    def _find(self, tokens: list[int], length: int, stop: int) -> int:
        """Where the last `length` tokens last ended, up to `stop`, or 0."""
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        found = self._text.rfind(self._text[-length:], 0, stop)
        return found + length if found >= 0 else 0


class MatchOdds:
    """A match of n tokens holds for one more at odds of n to d, where the doubt d is fitted to the row's matches."""

    def __init__(self) -> None:
        self._failed, self._held = 16.0, 8.0  # SmolLM2 on GSM8K has a doubt of 2

    def chance(self, length: int) -> float:
        counted = min(length, LONGEST_COUNTED)
        return counted / (counted + self._failed / self._held)

    def observe(self, match: Match, tokens: list[int]) -> None:
        for length, (copied, token) in enumerate(zip(match.tokens, tokens, strict=False), match.length):
            if copied != token:
                self._failed += min(length, LONGEST_COUNTED)
                return
            self._held += 1

    def join(self, match: Match, drafted: Scores) -> Scores:
        """The match's paths and the drafter's. Where the two compete for a token, they share its probability."""
        copied, scores, corrections, score = tuple(match.tokens), Scores(), [], 0.0
        for depth in range(len(copied)):
            before, chance = drafted.get(copied[:depth], 0.0), self.chance(match.length + depth)
            theirs = math.exp(drafted[copied[: depth + 1]] - before) if copied[: depth + 1] in drafted else 0.0
            corrections.append(score + math.log1p(-chance) - before)
            scores[copied[: depth + 1]] = score = score + math.log(chance + (1 - chance) * theirs)
        corrections.append(score - drafted.get(copied, 0.0))
        shared = {(): 0} | {path: len(path) for path in scores}
        for path, own in drafted.items():
            if path not in shared:
                shared[path] = shared[path[:-1]]
                scores[path] = own + corrections[shared[path]]
        return scores
