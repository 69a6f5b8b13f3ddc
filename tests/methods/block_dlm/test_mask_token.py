import pytest
import torch

import lit_dlm
from lit_dlm import Autoregressive, BlockDLM
from tests.tiny import SMOL, block_causal, chat, documents, masked_logits, stock, tiny, whole_batch


def train_save_and_load(model, folder, prompt):
    """The reloaded model has the trained weights, the same mask token, and sees all of the prompt."""
    eos = model.codec.stop_token_ids[0]
    before = model.backbone.embed(torch.tensor([model.mask_token_id, eos])).detach().clone()
    model(whole_batch(documents(chat(prompt, [5, 6, 7, 8, 9, 10, 11, 12, eos]))))["loss"].backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    model.save(folder)
    loaded = lit_dlm.load(folder, device="cpu")
    after = loaded.backbone.embed(torch.tensor([loaded.tokenizer.mask_token_id, eos]))
    assert loaded.mask_token_id == model.mask_token_id
    assert torch.equal(after, model.backbone.embed(torch.tensor([model.mask_token_id, eos])))
    assert (after != before).any(-1).all()
    ids = prompt + [model.mask_token_id] * (-len(prompt) % 4 or 4)
    logits = masked_logits(stock(model), ids, block_causal(len(ids), 4))[len(prompt) :, : model.mask_token_id]
    [result] = loaded.generate([prompt], threshold=0, max_new_tokens=1)
    assert result.token_ids == [logits[0].argmax()]


@pytest.mark.parametrize("tied", [False, True])
def test_no_spare_row_and_a_pad_id_that_ends_turns(tmp_path, tied):
    eos = tiny(Autoregressive).tokenizer.eos_token_id
    model = tiny(BlockDLM, config={"tie_word_embeddings": tied, "pad_token_id": eos}, block_size=4)
    assert (model.mask_token_id, model.backbone.vocab_size) == (327, 328)
    train_save_and_load(model, tmp_path / "model", [1, eos, 2, eos, 3])


def test_a_spare_row_is_used_without_a_resize():
    model = tiny(BlockDLM, config={"vocab_size": 340})
    assert (model.mask_token_id, model.backbone.vocab_size) == (327, 340)


def test_the_tokenizers_own_mask_token_keeps_its_weights(tmp_path):
    start = tiny(Autoregressive)
    start.tokenizer.mask_token = "<|system|>"
    start.save(tmp_path / "start")
    model = BlockDLM(str(tmp_path / "start"))
    assert model.mask_token_id == start.tokenizer.convert_tokens_to_ids("<|system|>")
    torch.testing.assert_close(model.state_dict(), start.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_smollm2_has_both(tmp_path):
    model = BlockDLM(SMOL, block_size=4)
    assert model.mask_token_id == 49152
    prompt = model.codec.encode_prompt("Say hi.")
    assert model.tokenizer.pad_token_id in prompt
    train_save_and_load(model, tmp_path / "model", prompt)
