"""A model in memory as the backbone or the target."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lit_dlm
from lit_dlm import AdamW, Autoregressive, BlockDLM, DLiteDrafter, PDDStudent, UserError
from tests.methods.sigma.models import sigma_model
from tests.tiny import stock, tiny
from tests.training.scripts import assert_same_weights, data, trainer, weights

SMALL_DRAFTER = {"feature_count": 2, "layers": 1}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loaded_model_is_the_same_as_its_folder_and_is_left_alone(tied, dtype):
    source = tiny(Autoregressive, config={"tie_word_embeddings": tied})
    stock(source).to(dtype).save_pretrained("folder")
    source.tokenizer.save_pretrained("folder")
    loaded, tokenizer = AutoModelForCausalLM.from_pretrained("folder"), AutoTokenizer.from_pretrained("folder")
    before, vocabulary = copy.deepcopy(loaded.state_dict()), len(tokenizer)
    ours, named = (
        BlockDLM(backbone, optimizer=AdamW(0.01), **more)
        for backbone, more in ((loaded, {"tokenizer": tokenizer}), ("folder", {}))
    )
    assert (ours.settings(), ours.start_fingerprint) == (named.settings(), named.start_fingerprint)
    for model in (ours, named):
        trainer(max_steps=2).fit(model, data())
    assert_same_weights(weights(ours), weights(named))
    assert_same_weights(loaded.state_dict(), before)
    assert (len(tokenizer), loaded.config._attn_implementation) == (vocabulary, "sdpa")


def test_a_model_without_files_needs_its_tokenizer():
    source = tiny(Autoregressive)
    with pytest.raises(UserError, match="pass its tokenizer="):
        Autoregressive(stock(source))
    with pytest.raises(UserError, match="not a Linear"):
        Autoregressive(torch.nn.Linear(2, 2))
    assert_same_weights(weights(Autoregressive(stock(source), tokenizer=source.tokenizer)), weights(source))


def test_a_student_starts_from_a_teacher_in_memory_as_from_its_folder():
    teacher = sigma_model()
    teacher.save("teacher")
    students = []
    for backbone in (teacher, "teacher"):
        torch.manual_seed(0)
        students.append(PDDStudent(backbone, steps=2, fine_steps=4, head_size=8))
    assert_same_weights(*map(weights, students))


def test_a_saved_drafter_finds_a_target_that_was_saved_and_asks_for_one_that_was_not():
    target = tiny(Autoregressive)
    trainer(max_steps=1).fit(target, data())
    DLiteDrafter(target, **SMALL_DRAFTER).save("alone")
    with pytest.raises(UserError, match="only ever in memory"):
        lit_dlm.load("alone")
    with pytest.raises(UserError, match="another target"):
        DLiteDrafter.from_pretrained("alone", target=tiny(Autoregressive))
    assert DLiteDrafter.from_pretrained("alone", target=target).layers == 1

    target.save_pretrained("target")
    DLiteDrafter(target, **SMALL_DRAFTER).save("beside")
    assert lit_dlm.load("beside").target.endswith("target")


def test_from_pretrained_says_when_it_only_starts_a_conversion(caplog):
    tiny(Autoregressive).save_pretrained("plain")
    Autoregressive.from_pretrained("plain")
    assert not caplog.text
    assert BlockDLM.from_pretrained("plain", block_size=2).block_size == 2
    assert "plain is no BlockDLM yet" in caplog.text
