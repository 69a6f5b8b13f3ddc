import json
import multiprocessing
import os
import pickle
import signal
import tracemalloc
from pathlib import Path

import pytest

from lit_dlm.data.chat.codec import MASK_TOKEN, Codec
from lit_dlm.data.token_cache.corpus import Corpus
from lit_dlm.data.word_problems import EOS, build_tokenizer
from lit_dlm.errors import UserError

pytestmark = [pytest.mark.usefixtures("small_shards"), pytest.mark.filterwarnings("ignore:.*fork")]

TEXTS = [f"text {i} " + "x" * (i % 23) for i in range(200)]


def stored(cache):
    return {str(path.relative_to(cache)): path.read_bytes() for path in Path(cache).glob("*/*")}


class Stream:
    """A stand-in for a streamed data set, which notes the rows that are read."""

    def __init__(self, files, read, fail_after=None):
        self.files, self.read, self.fail_after, self.num_shards = files, read, fail_after, len(files)

    def shard(self, count, index):
        return Stream([self.files[index]], self.read, self.fail_after)

    def __iter__(self):
        for text in self.files[0]:
            if len(self.read) == self.fail_after:
                raise ConnectionError("reset")
            self.read.append(text)
            yield {"text": text}


@pytest.fixture
def serve(monkeypatch):
    """Serves texts as hub:me/set:train in files of 50, and returns the list of those that get read."""

    def serve(texts=TEXTS, fail_after=None):
        read, files = [], [texts[first : first + 50] for first in range(0, len(texts), 50)]
        monkeypatch.setattr("datasets.load_dataset", lambda *_, split, streaming: Stream(files, read, fail_after))
        return read

    return serve


HUB = {"train": "hub:me/set:train", "max_length": 64, "batch_size": 2}


def test_many_shards_hold_every_token_once_and_no_copy_of_a_held_out_row(attached, serve, codec, tmp_path):
    serve(TEXTS + TEXTS)
    data = attached(**HUB)
    held = codec.tokenizer.decode(data.val_documents().token_ids).split(EOS)[:-1]
    text = "".join(codec.tokenizer.decode(piece.token_ids) for piece in data.train_documents())
    assert held
    assert text == "".join(row + EOS for row in TEXTS + TEXTS if row not in held)
    assert len(list(tmp_path.glob("cache/*/0*.tokens"))) > 10


@pytest.mark.parametrize("budget", [None, 1000])
def test_the_bytes_are_the_same_for_any_number_of_workers(budget, attached, write, tmp_path):
    rows = [{"question": text, "answer": i} for i, text in enumerate(TEXTS)]
    # Workers read ahead, past the budget, and must not trip over what one process never meets.
    path = write(rows if budget is None else [*rows[:80], "no row"])
    for workers in (1, 8):
        attached(
            train=path, max_length=40, token_budget=budget, cache_dir=tmp_path / str(workers), overlong="skip"
        ).load_training_data(workers)
    assert stored(tmp_path / "1") == stored(tmp_path / "8") != {}


def test_a_bad_row_is_named_from_a_worker(attached, write):
    with pytest.raises(UserError, match="line 201: no known fields"):
        attached(train=write([*({"text": text} for text in TEXTS), {}])).load_training_data(workers=2)


def test_a_broken_stream_goes_on_in_the_file_where_it_stopped(attached, serve, tmp_path):
    serve()
    attached(**HUB, cache_dir=tmp_path / "whole").load_training_data()
    serve(fail_after=140)
    with pytest.raises(UserError, match=r"cannot be loaded \(reset\)"):
        attached(**HUB).load_training_data()
    read = serve()
    attached(**HUB).load_training_data()
    assert read == TEXTS[100:]
    assert stored(tmp_path / "cache") == stored(tmp_path / "whole")


def test_a_budget_reads_only_the_start_and_a_larger_one_adds_to_it(attached, serve, tmp_path):
    read = serve()
    small = attached(**HUB, token_budget=500).fingerprint()
    assert len(read) < 60
    attached(**HUB, token_budget=2000).load_training_data()
    attached(**HUB, token_budget=2000, cache_dir=tmp_path / "at-once").load_training_data()
    assert stored(tmp_path / "cache") == stored(tmp_path / "at-once")
    read = serve()
    assert attached(**HUB, token_budget=500).fingerprint() == small
    assert not read


def test_plain_text_is_not_read_again_for_another_way_with_overlong_chat(attached, serve):
    serve()
    before = attached(**HUB).fingerprint()
    read = serve()
    assert attached(**HUB, overlong="skip").fingerprint() == before
    assert not read


def test_validating_reads_only_the_first_shard(attached, serve):
    read = serve()
    alone = attached(**HUB).val_documents().token_ids.tolist()
    assert len(read) < 40
    data = attached(**HUB)
    data.load_training_data()
    assert data.val_documents().token_ids.tolist() == alone


@pytest.mark.parametrize("changed", [TEXTS[1:], TEXTS[:3], []], ids=["shifted", "shorter", "gone"])
def test_a_hub_set_that_has_changed_is_not_joined_to_its_old_shards(changed, attached, serve):
    serve()
    attached(**HUB, token_budget=500).load_training_data()
    serve(changed)
    with pytest.raises(UserError, match="has changed since its first shards were written; delete"):
        attached(**HUB).load_training_data()


def test_a_mask_token_changes_neither_the_cache_nor_the_tokens(attached, write, codec, tmp_path):
    tokenizer = build_tokenizer()
    tokenizer.add_special_tokens({"mask_token": MASK_TOKEN})
    path = write([{"text": f"a {MASK_TOKEN}"}])
    documents = attached(val=path, codec=Codec(tokenizer, stop_token_ids=[])).val_documents()
    assert documents.token_ids.tolist() == codec.tokenizer.encode(f"a {MASK_TOKEN}{EOS}")
    assert tokenizer.encode(MASK_TOKEN) == [tokenizer.mask_token_id]
    attached(val=path).val_documents()
    assert len(list(tmp_path.glob("cache/*/"))) == 1


def test_300_billion_tokens_open_and_shuffle_in_a_few_megabytes(attached, serve, tmp_path, monkeypatch):
    serve()
    attached(**HUB).load_training_data()
    [path] = tmp_path.glob("cache/*/manifest.json")
    manifest = json.loads(path.read_text())
    one = manifest["shards"][0] | {"tokens": 1 << 26, "examples": 1 << 20, "documents": 1 << 20}
    path.write_text(json.dumps(manifest | {"shards": [one] * 4500}))
    monkeypatch.setattr("lit_dlm.data.token_cache.shards.Shard.check", lambda *_, **__: None)
    tracemalloc.start()
    data = attached(**HUB, token_budget=3e11)
    assert data.fingerprint()
    assert data.budget_steps == 300_000_000_000 // 128
    chosen = data._train().mixture(0).step(10**6, 1024)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(chosen.tolist())) == 1024
    assert peak < 2e7


def test_a_loaders_worker_is_sent_no_tokens(attached, write):
    steps = attached(train=write([{"text": text * 9} for text in TEXTS[:2]])).train_dataloader().steps
    assert len(pickle.dumps(steps)) < 3000
    assert pickle.loads(pickle.dumps(steps))[3][0].whole.token_ids.equal(steps[3][0].whole.token_ids)


def test_after_sigkill_two_processes_at_once_finish_the_same_bytes_and_repeat_no_shard(attached, write, tmp_path):
    def work(die_at):
        def commit_or_die(corpus):
            if len(corpus.shards) == die_at:  # The shard is in place, and does not count yet.
                os.kill(os.getpid(), signal.SIGKILL)
            with (tmp_path / "commits").open("a") as file:
                print(len(corpus.shards) + corpus.complete, file=file)
            commit(corpus)

        commit, Corpus.write_manifest = Corpus.write_manifest, commit_or_die
        attached(**settings, cache_dir=tmp_path / "killed").load_training_data(workers=2)

    def exit_codes(*deaths):
        processes = [multiprocessing.get_context("fork").Process(target=work, args=[at]) for at in deaths]
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
        return [process.exitcode for process in processes]

    settings = {"train": write([{"text": text} for text in TEXTS]), "max_length": 64}
    attached(**settings).load_training_data()
    assert exit_codes(4) == [-signal.SIGKILL]
    assert exit_codes(None, None) == [0, 0]
    assert stored(tmp_path / "killed") == stored(tmp_path / "cache")
    commits = [int(count) for count in (tmp_path / "commits").read_text().split()]
    assert commits == sorted(set(commits))
