"""Drafts that copy from earlier in the text, as agents so often do."""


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
