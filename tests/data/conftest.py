import json
from pathlib import Path

import pytest

from lit_dlm.data.chat.codec import Codec
from lit_dlm.data.module import DataModule
from lit_dlm.data.word_problems import build_tokenizer


@pytest.fixture(scope="session")
def codec():
    return Codec(build_tokenizer(), stop_token_ids=[])


@pytest.fixture
def write(tmp_path):
    """Writes rows as JSON Lines and returns the path."""

    def write(rows, name="data.jsonl"):
        path = tmp_path / name
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    return write


@pytest.fixture
def attached(tmp_path, codec):
    """Makes a DataModule that is ready for use without a trainer."""

    def attached(*, codec=codec, context_length=4096, seed=0, **settings):
        data = DataModule(**{"cache_dir": str(tmp_path / "cache"), **settings})
        data.attach(codec, context_length, seed)
        return data

    return attached


@pytest.fixture
def shared_data():
    folder = Path(__file__).parents[3] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder


@pytest.fixture
def small_shards(monkeypatch):
    """Shards of a few hundred tokens. There are many, so they do not wait for the disk."""
    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setattr("lit_dlm.data.token_cache.chunks.CHUNK_CHARACTERS", 100)
    monkeypatch.setattr("lit_dlm.data.token_cache.writing.SMALLEST_SHARD", 300)
