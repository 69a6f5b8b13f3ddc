"""The two-stream pass, the loss and the bound, against stock transformers under dense masks."""

import math
from itertools import permutations

import pytest
import torch
from torch.testing import assert_close

from lit_dlm import BlockDLM
from lit_dlm.backbone.kv.cache import KVCache
from lit_dlm.engine.row import Request, Row
from lit_dlm.methods.block_dlm import Bidirectional, CleanPrefix, NoisyPrefix, RightmostMasking, module, training
from lit_dlm.methods.block_dlm.decoding import OpenBlock
from tests.tiny import block_causal, chat, documents, masked_logits, random_tokens, stock, tiny, whole_batch

B = 4
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def model_of(family="qwen3", config=None, **settings):
    return tiny(BlockDLM, family, config, block_size=B, **settings)


def answer(model, length):
    return [*random_tokens(length - 1, seed=7), model.tokenizer.eos_token_id]


def two_stream_logits(model, whole, choose=lambda scored: scored & (torch.arange(scored.shape[1]) != 2)):
    blocks = model._cut(whole)
    masked = choose(blocks.scored(blocks.max_width))
    streams = model._streams(whole, blocks, masked)
    logits = model.backbone.logits(model.backbone(streams.token_ids, streams.layout, streams.outputs))
    return streams, logits.detach().split(masked.sum(-1).tolist())


def test_each_answer_gets_its_own_copy_of_a_block_and_the_fill_exists_only_there():
    model = model_of()
    E, M = model.tokenizer.eos_token_id, model.mask_token_id
    whole = documents(chat([1, 2, 3, 4, 5, 6, 7], [8, E], [9], [10, 11, E], [12]), chat([13], [14]))
    streams, _ = two_stream_logits(model, whole, torch.zeros_like)
    clean, noisy = streams.token_ids[: streams.clean_length], streams.token_ids[streams.clean_length :]
    assert clean.tolist() == [1, 2, 3, 4, 5, 6, 7, 8, E, 9, 10, 11]
    assert noisy.view(-1, B).tolist() == [[5, 6, 7, 8], [E, E, E, E], [E, 9, 10, 11], [E, E, E, E], [13, 14, M, M]]
    assert streams.layout.positions[streams.clean_length :: B].tolist() == [4, 8, 8, 12, 0]
    assert two_stream_logits(model, whole, lambda scored: scored)[0].targets.tolist() == [
        8,
        *[E] * 4,
        10,
        11,
        *[E] * 4,
        14,
    ]


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("window", [None, 3, 6])
def test_two_stream_logits_equal_those_of_a_dense_mask_and_of_cached_decoding(shift, window):
    model = model_of("mistral", {"sliding_window": window}, token_shift=shift)
    prompt, reply = random_tokens(5), answer(model, 11)
    text, plain = prompt + reply, stock(model)
    _, trained = two_stream_logits(model, documents(chat(random_tokens(3), answer(model, 1)), chat(prompt, reply)))

    stepper, cache, decoded = model.stepper(model.sampler), KVCache(1, 20), []
    row = Row(Request(prompt, 0), slot=0, reused=0, limit=99, sampler=model.sampler, codec=model.codec)
    head = model.backbone.logits
    model.backbone.logits = lambda hidden: decoded.append(head(hidden)) or head(hidden)
    for start, logits in zip((4, 8, 12), trained[1:], strict=True):
        block = [text[p] if p < len(prompt) or p % B == 2 else None for p in range(start, start + B)]
        masks = [start + column - shift for column, token in enumerate(block) if token is None]
        ids = text[:start] + [model.mask_token_id if token is None else token for token in block]
        distance = torch.arange(len(ids))[:, None] - torch.arange(len(ids))
        visible = block_causal(len(ids), B) & (distance < (window or 99))
        assert_close(logits, masked_logits(plain, ids, visible)[masks], **CLOSE)
        with model.backbone.inference():
            if start == 4:
                stepper.prefill(cache, [row], [4])
            row.tokens, row.state = text[: max(start, len(prompt))], OpenBlock(start, block)
            stepper.step(cache, [row])
        assert_close(decoded[-1], logits, **CLOSE)


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("attention", [CleanPrefix(), NoisyPrefix()])
def test_a_blocks_clean_copy_and_all_after_it_change_its_logits_by_exactly_zero(attention, shift):
    model = model_of(attention=attention, token_shift=shift)
    prompt, reply, other = random_tokens(4), random_tokens(12), chat(random_tokens(3), random_tokens(6))
    _, before = two_stream_logits(model, documents(chat(prompt, reply), other), lambda scored: scored)
    _, after = two_stream_logits(model, documents(chat(prompt, reply[:4] + [7] * 8), other), lambda scored: scored)
    changed = [not torch.equal(a, b) for a, b in zip(before, after, strict=True)]
    assert changed == [False, False, isinstance(attention, CleanPrefix), False, False, False]


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("attention", [NoisyPrefix(), Bidirectional(canvas=10)])
def test_the_ablated_patterns_are_one_noisy_sequence_under_their_mask(attention, shift):
    model = model_of(attention=attention, token_shift=shift)
    prompt, reply, bidirectional = random_tokens(6), answer(model, 8), isinstance(attention, Bidirectional)
    masks = [7, 8, 9, 12, 15]
    ids = [model.mask_token_id if p in masks else token for p, token in enumerate(prompt + reply + reply[-1:] * 2)]

    def choose(scored):
        return torch.isin(torch.arange(16), torch.tensor(masks))[0 if bidirectional else 4 :].view(scored.shape)

    _, logits = two_stream_logits(model, documents(chat(prompt, reply)), choose)
    expected = masked_logits(stock(model), ids, block_causal(16, 16 if bidirectional else B))
    assert_close(torch.cat(logits), expected[[p - shift for p in masks]], **CLOSE)


def test_with_a_shift_a_documents_first_token_is_not_scored():
    text = random_tokens(8)
    for shift in (False, True):
        streams, _ = two_stream_logits(model_of(token_shift=shift), documents(chat([], text)), lambda scored: scored)
        assert streams.targets.tolist() == text[shift:]


def fix_levels(monkeypatch, *levels):
    uniform = (torch.tensor(levels, dtype=torch.float64) - 0.001) / 0.999
    monkeypatch.setattr(training, "stratified_uniform", lambda *_: uniform)


def test_the_loss_is_cross_entropy_over_t_per_supervised_token(monkeypatch):
    model = model_of(masking=RightmostMasking())
    prompt, reply, M = random_tokens(6), answer(model, 7), model.mask_token_id
    text, plain = prompt + reply + reply[-1:] * 3, stock(model)
    fix_levels(monkeypatch, 0.4, 0.1, 0.8)  # 1 of 2, none of 4, and 3 of 4
    first = masked_logits(plain, [*text[:7], M], block_causal(8, B)).log_softmax(-1)[7, text[7]]
    last = masked_logits(plain, [*text[:13], M, M, M], block_causal(16, B)).log_softmax(-1)[13:, reply[-1]].sum()
    assert_close(model(whole_batch(documents(chat(prompt, reply))))["loss"], -(first / 0.4 + last / 0.8) / 10)


def test_a_batch_without_a_mask_gives_zero_and_a_gradient_for_every_weight(monkeypatch):
    model = model_of()
    fix_levels(monkeypatch, 0.01)
    loss = model(whole_batch(documents(chat([1], [2, 3, 4]))))["loss"]
    loss.backward()
    assert loss == 0
    assert all((parameter.grad == 0).all() for parameter in model.parameters())


def test_the_mask_id_in_the_text_is_just_a_token(monkeypatch):
    model = model_of(masking=RightmostMasking())
    M = model.mask_token_id
    fix_levels(monkeypatch, 0.3)
    expected = -masked_logits(stock(model), [M, M, 5, M], block_causal(4, B)).log_softmax(-1)[3, 6] / 0.3 / 3
    assert_close(model(whole_batch(documents(chat([M], [M, 5, 6]))))["loss"], expected)


def bound_by_orders(model, context, continuation):
    """The mean, over all orders of revealing each block, of the chain rule's log-likelihood."""
    plain, text, total = stock(model), context + continuation, 0.0
    if isinstance(model.attention, Bidirectional):
        windows = [(start, start + B) for start in range(len(context), len(text), model.attention.canvas)]
    else:
        windows = [(start, start + B) for start in range(len(context) // B * B, len(text), B)]
    for start, end in windows:
        scored = range(max(start, len(context)), min(end, len(text)))
        for order in permutations(scored):
            ids = text[: scored.start] + [model.mask_token_id] * (end - scored.start)
            for position in order:
                logits = masked_logits(
                    plain, ids, block_causal(end, end if isinstance(model.attention, Bidirectional) else B)
                )
                total += logits[position - model.token_shift].log_softmax(-1)[text[position]] / math.factorial(
                    len(order)
                )
                ids[position] = text[position]
    return total


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("attention", [CleanPrefix(), NoisyPrefix(), Bidirectional(canvas=4)])
def test_score_equals_the_mean_over_all_orders(attention, shift, monkeypatch):
    monkeypatch.setattr(module.CachedCleanStream, "tokens_per_pass", 5 * B)
    model = model_of(attention=attention, token_shift=shift)
    lengths = (9, 3, 1)
    contexts, continuations = (
        [random_tokens(6), random_tokens(6), random_tokens(8)],
        [answer(model, n) for n in lengths],
    )
    expected = [bound_by_orders(model, *pair) for pair in zip(contexts, continuations, strict=True)]
    assert_close(model.score(contexts, continuations), torch.stack(expected), atol=1e-3, rtol=1e-4)


def test_the_monte_carlo_score_of_three_tokens_matches_enumeration():
    model, context, continuation = model_of(), random_tokens(4), random_tokens(3)
    estimates = torch.cat([model.score([context], [continuation], draws=6, seed=seed) for seed in range(150)])
    error = estimates.std() / math.sqrt(len(estimates))
    assert 0 < error < 0.1
    assert abs(estimates.mean() - bound_by_orders(model, context, continuation)) < 3 * error


def test_candidates_share_their_draws_and_the_context_is_read_once():
    model, context, continuation, widths = model_of(), random_tokens(40), random_tokens(4), []
    model.backbone.register_forward_pre_hook(lambda _, args: widths.append(len(args[0])))
    first, _, third = model.score([context] * 3, [continuation, random_tokens(4, 1), continuation], draws=5)
    assert widths == [40 + 5 * B, 5 * B, 5 * B]
    assert_close(first, third)


def test_the_validation_bound_estimates_the_exact_one_without_the_fill():
    model = model_of()
    prompt, reply = random_tokens(6), answer(model, 4)
    with torch.no_grad():
        total, count = model.measures(whole_batch(documents(*[chat(prompt, reply)] * 2000)))["bound"]
    assert count == 4 * 2000
    assert_close(total / 2000, -bound_by_orders(model, prompt, reply), rtol=0.01, atol=0)


def test_embed_is_the_mean_of_the_last_layer_under_full_attention():
    model, texts = model_of(), [random_tokens(11), random_tokens(2)]
    plain = stock(model).model
    expected = [plain(torch.tensor([t]), attention_mask=torch.zeros(1, 1, len(t), len(t)))[0][0].mean(0) for t in texts]
    assert_close(model.embed(texts), torch.stack(expected), **CLOSE)
