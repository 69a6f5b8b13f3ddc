"""A tokenised source: a folder of shards, and a manifest. Replacing the manifest is what makes a shard count."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from lit_dlm.data.token_cache.chunks import Position
from lit_dlm.data.token_cache.shards import Shard, written_whole
from lit_dlm.data.token_cache.tokenising import Report
from lit_dlm.errors import UserError

MANIFEST = "manifest.json"


@dataclass
class Corpus:
    folder: Path
    shards: list[Shard] = field(default_factory=list)
    held_out: Shard | None = None
    held_digests: list[int] = field(default_factory=list)
    report: Report = field(default_factory=Report)
    position: Position = field(default_factory=Position)
    complete: bool = False  # the source has no more rows

    @classmethod
    def read(cls, folder: Path) -> "Corpus":
        if not (folder / MANIFEST).is_file():
            return cls(folder)
        try:
            stored = json.loads((folder / MANIFEST).read_bytes())
            return cls(
                folder,
                [Shard(folder, **shard) for shard in stored["shards"]],
                stored["held_out"] and Shard(folder, **stored["held_out"]),
                stored["held_digests"],
                Report(**stored["report"]),
                Position(*stored["position"]),
                stored["complete"],
            )
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise UserError(f"the {MANIFEST} of cached tokens is damaged; delete {folder}") from error

    def write_manifest(self) -> None:
        with written_whole(self.folder / MANIFEST) as file:
            stored = asdict(self, dict_factory=lambda items: {key: value for key, value in items if key != "folder"})
            if not self.report.turns:  # The first release may share this cache, and would call the key damage.
                del stored["report"]["turns"]
            file.write(json.dumps(stored).encode())

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def examples(self) -> int:
        return sum(shard.examples for shard in self.shards)

    def covers(self, tokens: float) -> bool:
        return self.complete or self.tokens >= tokens
