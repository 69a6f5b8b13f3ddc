"""The PyTorch path does little more work, and keeps little more memory, than it has to."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given

from lit_dlm_kernels import span_attention
from lit_dlm_kernels.torch_backend import prefixes
from lit_dlm_kernels.torch_backend.plan import plan_tiles
from tests.kernels.attention.layouts import LAYOUTS, decoding, packed, two_streams
from tests.kernels.attention.strategies import layouts, seeded
from tests.kernels.harness import assert_equals_reference, attend, make_inputs


@seeded(40)
@given(layouts(max_queries=600, max_keys=400))
def test_a_plan_holds_each_visible_pair_exactly_once(layout):
    mask = layout.mask()
    batch, queries, keys = mask.shape
    plan = plan_tiles(layout.spans(), torch.float32)
    tiles = -(-queries // plan.tile_size)
    counts = torch.zeros(batch, 1, tiles * plan.tile_size, keys)
    for prefix in plan.prefixes:
        counts[prefix.queries][..., prefix.keys[-1]] += 1
    for tile_batch in plan.batches:
        slot_keys, slot_mask = tile_batch.keys_and_mask()
        for tile, flat_keys, seen in zip(
            tile_batch.tiles, slot_keys.view(-1, tile_batch.width), slot_mask == 0, strict=True
        ):
            counts.view(-1, plan.tile_size, keys)[tile].index_add_(1, flat_keys - tile // tiles * keys, seen[0].float())
    assert torch.equal(counts[:, 0, :queries], mask.float())


@seeded(60)
@given(layouts(max_queries=100, max_keys=100))
def test_splitting_off_shared_prefixes_wherever_possible_equals_the_reference(layout):
    inputs = make_inputs(layout, torch.float64, head_size=4)
    with mock.patch.multiple(prefixes, QUERIES_PER_PREFIX=(7, 3), MIN_PREFIX_KEYS=1):
        assert_equals_reference(attend("torch", layout, inputs), layout, inputs)


def test_a_batch_of_tiny_documents_takes_a_few_dense_calls():
    plan = plan_tiles(two_streams([(12 + i % 13, 4) for i in range(32)], 8).spans(), torch.float32)
    assert len(plan.batches) + len(plan.prefixes) <= 6


def test_a_long_document_computes_few_hidden_pairs():
    layout = two_streams([(0, 64)], 32)
    plan = plan_tiles(layout.spans(), torch.float32)
    pairs = sum(len(batch.tiles) * plan.tile_size * batch.width for batch in plan.batches)
    pairs += sum((q[-1].stop - q[-1].start) * (k[-1].stop - k[-1].start) for q, k in plan.prefixes)
    assert pairs <= 1.1 * layout.mask().sum()


def test_tiles_too_wide_to_keep_their_masks_equal_the_reference():
    layout = packed([900], window=700)
    inputs = make_inputs(layout, head_size=4)
    assert_equals_reference(attend("torch", layout, inputs), layout, inputs)


def tensor_bytes(value):
    if isinstance(value, torch.Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(map(tensor_bytes, value))
    return tensor_bytes(list(vars(value).values())) if hasattr(value, "__dict__") else 0


@pytest.mark.parametrize(
    "document",
    [
        lambda length: two_streams([(0, length // 32)], 32),
        lambda length: packed([length], window=length // 2),
    ],
    ids=["two streams", "sliding window"],
)
def test_what_is_kept_for_the_backward_pass_grows_no_faster_than_the_length(document):
    def kept_bytes(length):
        layout = document(length)
        spans = layout.spans()
        out = span_attention(*(x.requires_grad_() for x in make_inputs(layout, head_size=4)[:3]), spans)
        return tensor_bytes([out.grad_fn.saved_tensors, spans.cached(plan_tiles, torch.float32)])

    assert kept_bytes(4096) <= 4.2 * kept_bytes(1024)


@pytest.fixture
def sdpa():
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as spy:
        yield spy


def test_decoding_is_one_sdpa_call_for_each_layer_on_the_cache_itself_with_one_shared_mask(sdpa):
    layout = LAYOUTS["one block, ragged"]
    q, k, v, _ = make_inputs(layout, heads=9, kv_heads=3)
    spans = layout.spans()
    for _ in range(2):
        span_attention(q, k, v, spans)
    (_, keys, values, mask), (*_, second_mask) = (call.args for call in sdpa.call_args_list)
    assert keys is k
    assert values is v
    assert mask is second_mask


def test_decoding_uses_no_mask_when_every_key_is_visible(sdpa):
    layout = decoding([30], 8, causal=False)
    span_attention(*make_inputs(layout)[:3], layout.spans())
    assert sdpa.call_args.args[3] is None


def test_a_long_input_gets_no_dense_mask_even_without_gradients(sdpa):
    layout = packed(10 * [60])
    span_attention(*make_inputs(layout)[:3], layout.spans())
    sdpa.assert_not_called()
