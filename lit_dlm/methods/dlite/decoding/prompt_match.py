"""Drafts that copy from earlier in the text, as agents so often do."""

import math


class MatchIndex:
    """Where each run of `length` tokens was last followed by another token. The text may only grow."""

    def __init__(self, length: int) -> None:
        self._length, self._indexed = length, length
        self._follower: dict[tuple[int, ...], int] = {}

    def continuation(self, tokens: list[int], most: int) -> list[int]:
        """What followed the text's last `length` tokens when they were last seen."""
        for end in range(self._indexed, len(tokens)):
            self._follower[tuple(tokens[end - self._length : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        start = self._follower.get(tuple(tokens[-self._length :]))
        return [] if start is None else tokens[start : start + most]


class MatchOdds:
    """How often a row's matches have stood: at their first token, and at a later one."""

    def __init__(self) -> None:
        self._reached, self._accepted = [2, 4], [1, 3]

    def scores(self, length: int) -> list[float]:
        """The log of the chance that a match stands up to each of its tokens."""
        first, later = (math.log(stood / tried) for stood, tried in zip(self._accepted, self._reached, strict=True))
        return [first + depth * later for depth in range(length)]

    def observe(self, match: list[int], tokens: list[int]) -> None:
        for depth, (drafted, token) in enumerate(zip(match, tokens, strict=False)):
            self._reached[depth > 0] += 1
            if drafted != token:
                return
            self._accepted[depth > 0] += 1
