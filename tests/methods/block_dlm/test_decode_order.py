"""The loss in decoding's order, against stock transformers under dense masks."""

import pytest
import torch

from lit_dlm import BlockDLM
from lit_dlm.methods.block_dlm import Bidirectional, CausalPrefix, CleanPrefix, FixedCountSampler, ThresholdSampler
from tests.tiny import block_causal, masked_logits, random_tokens, stock, tiny

B = 4
PROMPTS, ANSWERS = [random_tokens(6), random_tokens(4, 1)], [random_tokens(7, 2), random_tokens(2, 3)]


def dense_loss(model, prompt, answer, count):
    plain, mask, eos, total = stock(model), model.mask_token_id, model.codec.eos_token_id, 0
    first = len(prompt) if model.has_autoregressive_mode else len(prompt) // B * B
    text = [*prompt, *answer, eos]
    for start in range(first, len(text), B):
        truth = (text + [eos] * B)[: start + B]
        left, index = {*range(max(start, len(prompt)), start + B)}, torch.arange(start + B)
        causal = (index[:, None] >= index) | (index[:, None] >= start)
        visible = causal if model.has_autoregressive_mode else block_causal(start + B, B)
        while left:
            logits = masked_logits(plain, [mask if i in left else token for i, token in enumerate(truth)], visible)
            logits[:, mask] = -torch.inf
            log_p = logits.log_softmax(-1).roll(int(model.token_shift), 0)
            for place in sorted(left, key=lambda place, log_p=log_p: -log_p[place].max())[:count]:
                total -= float(log_p[place, truth[place]])
                left.remove(place)
    return total


@pytest.mark.parametrize(
    ("attention", "shift", "count"), [(CleanPrefix(), False, 1), (CleanPrefix(), True, 3), (CausalPrefix(), True, 2)]
)
def test_the_true_tokens_are_scored_where_the_model_is_surest(attention, shift, count):
    sampler = FixedCountSampler(tokens_per_step=count, block_size=B)
    model = tiny(BlockDLM, block_size=8, attention=attention, token_shift=shift, sampler=sampler)
    found = [one["decode_order_loss"] for one in model.answer_measures(PROMPTS, ANSWERS)]
    expected = [(dense_loss(model, p, a, count), len(a) + 1) for p, a in zip(PROMPTS, ANSWERS, strict=True)]
    assert found == [pytest.approx(pair, rel=1e-4) for pair in expected]


@pytest.mark.parametrize(
    "settings", [{"attention": Bidirectional(8)}, {"sampler": ThresholdSampler(whole_prompt=True)}]
)
def test_it_is_left_out_where_decoding_has_other_blocks(settings):
    assert tiny(BlockDLM, **settings).answer_measures(PROMPTS, ANSWERS) == [{}, {}]
