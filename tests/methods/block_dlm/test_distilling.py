"""Distilling for tokens a pass, and the samplers that go with it, against stock transformers under dense masks."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical
from torch.testing import assert_close

import lit_dlm
from lit_dlm import BlockDLM, UserError
from lit_dlm.callbacks import BlockPositions
from lit_dlm.methods.block_dlm import (
    CausalPrefix,
    CleanPrefix,
    DecodeOrderMasking,
    Distilling,
    EntropySampler,
    RightmostMasking,
    ThresholdSampler,
)
from tests.methods.block_dlm.test_joint import ADAPTED, CLOSE, PROMPTS, B, block_logits, joint, tokens
from tests.tiny import chat, documents, random_tokens, stock, tiny, whole_batch

ON_THE_GRID = CausalPrefix(random_offset=False)
PROMPT = random_tokens(5)


def with_masks(model, answer, masked):
    return [model.mask_token_id if place in masked else token for place, token in enumerate(answer)]


@pytest.mark.slow_if(lambda complement: complement)
@pytest.mark.parametrize("complement", [False, True])
def test_the_loss_is_the_mean_over_masks_of_cross_entropy_and_the_entropy_of_those_that_are_right(complement):
    distilling = Distilling(masked_share=0.5, complement=complement)
    model = joint(attention=ON_THE_GRID, masking=RightmostMasking(), distilling=distilling)
    plain, answer = stock(model), random_tokens(B, seed=3)
    answer[0] = int(plain(torch.tensor([PROMPT])).logits[0, -1].argmax())  # right, but no mask's prediction
    answer[2] = int(block_logits(plain, PROMPT, with_masks(model, answer, (2, 3)))[2].argmax())
    losses = []
    for masked in [(2, 3), (0, 1)][: 1 + complement]:
        logits = block_logits(plain, PROMPT, with_masks(model, answer, masked))
        for place in masked:
            entropy = Categorical(logits=logits[place] / 0.5).entropy()
            losses.append(-logits[place].log_softmax(-1)[answer[place]] + 2 * entropy * (place == 2))
            assert (logits[place].argmax() == answer[place]) == (place == 2)
    text, batch = torch.tensor(PROMPT + answer), whole_batch(documents(chat(PROMPT, answer)))
    found = model(batch)
    assert_close(found["diffusion"], torch.stack(losses).mean(), **CLOSE)
    assert_close(found["ar"], F.cross_entropy(plain(text[None]).logits[0, 4:-1], text[5:]), **CLOSE)
    validated = model.measures(batch)
    model.change("distilling", None)
    assert_close(model.measures(batch), validated)


@pytest.mark.slow
@pytest.mark.parametrize(("passes", "share"), [(1, 0.5), (2, 0.25), (4, 0.25), (4, 0.5), (4, 0.75), (9, 0.5)])
def test_the_masks_are_the_positions_that_decoding_would_fill_in_last(passes, share):
    model = joint(
        attention=ON_THE_GRID, masking=DecodeOrderMasking(passes), distilling=Distilling(0, masked_share=share)
    )
    plain = stock(model)
    for seed in range(5):
        answer, order = random_tokens(B, seed=seed), []
        while left := [place for place in range(B) if place not in order]:
            best = block_logits(plain, PROMPT, with_masks(model, answer, left)).softmax(-1).amax(-1)
            order += sorted(left, key=lambda place: -best[place])[: max(1, B // passes)]
        masked = order[-int(share * B) :]
        logits = block_logits(plain, PROMPT, with_masks(model, answer, masked))
        expected = F.cross_entropy(logits[masked], torch.tensor(answer)[masked])
        assert_close(model(whole_batch(documents(chat(PROMPT, answer))))["diffusion"], expected, **CLOSE)


@pytest.mark.parametrize(("share", "masks"), [(0, 1), (0.05, 1), (0.3, 1), (0.4, 2)])
def test_a_fixed_share_masks_at_least_one_position_and_keeps_the_losss_scale(share, masks):
    model = joint(attention=ON_THE_GRID, masking=RightmostMasking(), distilling=Distilling(0, masked_share=share))
    answer, masked = random_tokens(B), list(range(B - masks, B))
    logits = block_logits(stock(model), PROMPT, with_masks(model, answer, masked))
    expected = F.cross_entropy(logits[masked], torch.tensor(answer)[masked])
    assert_close(model(whole_batch(documents(chat(PROMPT, answer))))["diffusion"], expected, **CLOSE)


def test_under_the_shift_the_ar_modes_entropy_is_not_penalised():
    model = joint(attention=ON_THE_GRID, token_shift=True, distilling=Distilling(masked_share=1))
    plain = stock(model)
    first = int(plain(torch.tensor([PROMPT])).logits[0, -1].argmax())
    answer = [first, *random_tokens(B - 1)]
    logits = block_logits(plain, PROMPT, [model.mask_token_id] * B, True)
    assert (logits.argmax(-1) == torch.tensor(answer)).tolist() == [True] + [False] * (B - 1)
    found = model(whole_batch(documents(chat(PROMPT, answer))))["diffusion"]
    assert_close(found, F.cross_entropy(logits, torch.tensor(answer)), **CLOSE)


@pytest.mark.slow
def test_finding_the_order_under_autocast_leaves_every_weight_its_gradient():
    model = tiny(BlockDLM, block_size=B, masking=DecodeOrderMasking(), distilling=Distilling())
    with torch.autocast("cpu"):
        model(whole_batch(documents(chat(PROMPT, random_tokens(9)))))["loss"].backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


@pytest.mark.slow_if(lambda shift: shift)
@pytest.mark.parametrize("shift", [False, True])
def test_a_sliding_block_starts_at_its_first_mask_and_accepts_by_entropy(shift):
    model = joint(token_shift=shift)
    plain, mask, expected, passes = stock(model), model.mask_token_id, [], []

    def predict(text, block):
        logits = block_logits(plain, text, block, shift).index_fill(1, torch.tensor(mask), -torch.inf)
        return logits.argmax(-1), Categorical(logits=logits).entropy()

    most = float(predict(PROMPTS[0], [mask] * B)[1].mean())
    for prompt in PROMPTS:
        text, block, count = list(prompt), [], 0
        while len(text) < len(prompt) + 10:
            block = torch.tensor(block + [mask] * (B - len(block)))
            best, entropy = predict(text, block.tolist())
            entropy = entropy.where(block == mask, torch.inf)
            block, count = best.where((entropy <= most) | (entropy == entropy.min()), block).tolist(), count + 1
            while block and block[0] != mask:
                text.append(block.pop(0))
        expected.append(text[len(prompt) :][:10])
        passes.append(count)
    found = model.generate(PROMPTS, max_new_tokens=10, sampler=EntropySampler(max_entropy=most, sliding=True))
    assert [(one.token_ids, one.stats.forwards) for one in found] == list(zip(expected, passes, strict=True))
    assert tokens(model, sampler=EntropySampler(max_entropy=most)) != expected


@pytest.mark.slow
def test_the_settings_are_saved_only_when_used(tmp_path):
    model = joint(distilling=Distilling(1), masking=DecodeOrderMasking(3), sampler=EntropySampler(sliding=True))
    model.save(tmp_path)
    loaded = lit_dlm.load(tmp_path)
    assert (loaded.distilling, loaded.masking, loaded.sampler) == (model.distilling, model.masking, model.sampler)
    assert not any(name in str(joint().settings()) for name in ("distilling", "sliding"))


@pytest.mark.slow
def test_what_cannot_follow_a_sliding_block_says_so():
    model = joint("llama", sampler=ThresholdSampler(sliding=True))
    assert ["do not slide" in warning for warning in model.as_nemotron_export().warnings] == [True]
    with pytest.raises(UserError, match="no one position"):
        BlockPositions().check(model)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: joint(attention=CleanPrefix(), sampler=ThresholdSampler(sliding=True)), "sliding needs CausalPrefix"),
        (lambda: joint(distilling=Distilling(), **ADAPTED), "leave distilling out"),
        (lambda: Distilling(temperature=0), "temperature must be"),
        (lambda: Distilling(entropy_weight=float("nan")), "entropy_weight must be"),
        (lambda: Distilling(masked_share=1.5), "masked_share must be"),
        (lambda: DecodeOrderMasking(0), "passes must be"),
        (lambda: EntropySampler(max_entropy=-1), "max_entropy must be"),
    ],
)
def test_bad_settings_are_refused(make, cause):
    with pytest.raises(UserError, match=cause):
        make()
