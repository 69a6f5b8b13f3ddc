"""What a source's folder in the cache holds so far. Replacing this file is what makes a shard count."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from lit_dlm.data.token_cache.chunks import Position
from lit_dlm.data.token_cache.shards import Shard, written_whole
from lit_dlm.data.token_cache.tokenising import Report
from lit_dlm.errors import UserError

FILE = "manifest.json"


@dataclass
class Manifest:
    shards: list[Shard] = field(default_factory=list)
    held_out: Shard | None = None
    held_digests: list[int] = field(default_factory=list)
    report: Report = field(default_factory=Report)
    position: Position = field(default_factory=Position)
    complete: bool = False  # the source has no more rows

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        if not (folder / FILE).is_file():
            return cls()
        try:
            stored = json.loads((folder / FILE).read_bytes())
            return cls(
                [Shard(**shard) for shard in stored["shards"]],
                stored["held_out"] and Shard(**stored["held_out"]),
                stored["held_digests"],
                Report(**stored["report"]),
                Position(*stored["position"]),
                stored["complete"],
            )
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"the {FILE} of cached tokens is damaged; delete {folder}") from error

    def write(self, folder: Path) -> None:
        with written_whole(folder / FILE) as file:
            file.write(json.dumps(asdict(self)).encode())

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    def covers(self, tokens: float) -> bool:
        return self.complete or self.tokens >= tokens
