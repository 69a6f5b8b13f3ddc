import importlib
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from datasets import Dataset, DatasetDict

import lit_dlm
from lit_dlm import Autoregressive, BlockDLM, UserError
from tests.embeddings.small_tasks import FILES, LEFT, pooled, sts_score
from tests.methods.every_method import METHODS
from tests.tiny import tiny

TASK = SimpleNamespace(name="Toy")


@pytest.fixture
def encoder_of(mteb):
    return importlib.import_module("lit_dlm.evaluation.mteb_encoder").MTEBEncoder


def evaluate(mteb, encoder, cache=None):
    task = mteb.get_task("SICK-R")
    task.dataset, task.data_loaded = DatasetDict(test=Dataset.from_list(FILES["STSBenchmark"]["test"])), True
    return mteb.evaluate(encoder, task, cache=cache, encode_kwargs={"batch_size": 5}).task_results[0].get_score()


@pytest.mark.parametrize("name", METHODS)
def test_mteb_scores_every_method_as_scipy_scores_stock_pooling(name, mteb, encoder_of, tmp_path):
    model = METHODS[name](tmp_path)
    assert evaluate(mteb, encoder_of(model)) == pytest.approx(sts_score(model, causal=name != "block_dlm"), abs=1e-5)


def test_long_and_empty_texts_keep_their_rows_and_are_reported(model, encoder_of, caplog):
    long = " ".join(LEFT)
    ids, long_ids = model.tokenizer([LEFT[0], long])["input_ids"]
    encoder = encoder_of(model, max_length=len(ids))
    found = encoder.encode([{"text": ["", long]}, {"text": [LEFT[0], " \n"]}], task_metadata=TASK)
    eos = [model.tokenizer.eos_token_id]
    np.testing.assert_allclose(found, pooled(model, [eos, long_ids[: len(ids)], ids, eos]), atol=1e-4)
    assert asdict(encoder.counts["Toy"]) == {"texts": 4, "truncated": 1, "empty": 2}
    assert f"1 of 4 texts were cut to {len(ids)} tokens" in caplog.text
    assert "2 of 4 texts are empty" in caplog.text


def test_by_default_a_text_is_cut_at_the_context(encoder_of):
    model = tiny(Autoregressive, config={"max_position_embeddings": 8})
    found = encoder_of(model).encode([{"text": [" ".join(LEFT)]}], task_metadata=TASK)
    np.testing.assert_allclose(found, pooled(model, [model.tokenizer(" ".join(LEFT))["input_ids"][:8]]), atol=1e-4)
    with pytest.raises(UserError, match="context of 8, not 9"):
        encoder_of(model, max_length=9)


def test_what_would_give_a_wrong_score_is_refused(model, encoder_of):
    with pytest.raises(UserError, match="precision"):
        encoder_of(model).encode([{"text": LEFT}], task_metadata=TASK, precision="int8")
    with torch.no_grad():
        model.backbone.token_embeddings.fill_(torch.nan)
    with pytest.raises(UserError, match="not finite"):
        encoder_of(model).encode([{"text": LEFT}], task_metadata=TASK)


def test_mtebs_cache_serves_the_same_weights_and_no_others(model, mteb, encoder_of, tmp_path):
    cache, encoder = mteb.ResultCache(tmp_path / "cache"), encoder_of(model)
    before = evaluate(mteb, encoder, cache)
    again = encoder_of(model)
    assert evaluate(mteb, again, cache) == pytest.approx(before, abs=1e-5)
    assert not again.counts
    with torch.no_grad():
        model.backbone.token_embeddings.normal_()
    assert abs(sts_score(model) - before) > 0.01
    assert evaluate(mteb, encoder, cache) == pytest.approx(sts_score(model), abs=1e-5)


def test_the_revision_follows_all_that_changes_an_embedding_but_not_the_path(model, encoder_of):
    def revision(model, **settings):
        return encoder_of(model, **settings).mteb_model_meta.revision

    model.save("here")
    model.save("there")
    assert revision(lit_dlm.load("here")) == revision(lit_dlm.load("there"))
    retokenised = lit_dlm.load("here")
    retokenised.tokenizer.add_tokens(["has pens"])
    revisions = [
        revision(lit_dlm.load("here")),
        revision(lit_dlm.load("here"), max_length=4),
        revision(lit_dlm.load("here", dtype=torch.bfloat16)),
        revision(lit_dlm.load("here", config_overrides={"rms_norm_eps": 0.1})),
        revision(BlockDLM("here")),
        revision(retokenised),
    ]
    assert len(set(revisions)) == len(revisions)
