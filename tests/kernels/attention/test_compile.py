"""Span attention under `torch.compile`: one whole graph for all lengths."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lit_dlm_kernels import Spans, ops, recent_spans, span_attention
from lit_dlm_kernels.torch_backend import tiled
from tests.kernels.attention.layouts import LAYOUTS, Layout, decoding, packed
from tests.kernels.harness import DEVICE, TOLERANCES, assert_equals_reference, attend, call_here, make_inputs

# The compiler takes sizes that are equal in the first call to be always equal, so there they all differ.
SHORT = [decoding([30, 9, None], 7, causal=True), decoding([5, 0], 16, causal=False), decoding([3, 20], 70, True)]
# The PyTorch path leaves its single call, and splits off a shared prefix.
LONG = [*SHORT, decoding([140, 3], 530, causal=True)]
SIZES = {"heads": 4, "kv_heads": 2, "head_size": 8}


@pytest.fixture
def call(request, backend):
    return request.getfixturevalue("with_triton") if backend == "triton" else call_here


def three_layers(q, k, v, ranges, backend, checkpointed=False, scale=None):
    spans = Spans(ranges, k.shape[2])

    def layer(x):
        return x + span_attention(x, k, v, spans, scale, backend) / 2

    for _ in range(3):
        q = checkpoint(layer, q, use_reentrant=False) if checkpointed else layer(q)
    return q


def run(model, layout, mode="training", dtype=torch.float32):
    """The output and, in training, the gradients. The inputs are rounded to 16 bits, so every dtype gets the same."""
    *qkv, d_out = (x.to(DEVICE, dtype) for x in make_inputs(layout, torch.bfloat16, **SIZES))
    ranges = torch.tensor(layout.rows, device=DEVICE)
    if mode == "inference":
        with torch.inference_mode():
            return [model(*qkv, ranges)]
    qkv = [x.requires_grad_() for x in qkv]
    with torch.autocast(DEVICE, torch.bfloat16) if mode == "autocast" else nullcontext():
        out = model(*qkv, ranges)
    return [out, *torch.autograd.grad(out, qkv, d_out)]


def compile_once(function, compiler):
    """A second compilation raises."""
    torch.compiler.reset()
    compiled = torch.compile(function, backend=compiler, fullgraph=True, dynamic=True)
    return torch._dynamo.config.patch(error_on_recompile=True)(lambda *args: compiled(*args))


def check_compiled(backend, mode, compiler, layouts, dtype=torch.float32, scale=None):
    """Hold a compiled model to the eager reference on each layout."""
    model = partial(three_layers, backend=backend, checkpointed=mode == "checkpointed", scale=scale)
    compiled = compile_once(model, compiler)
    for layout in layouts:
        actual = run(compiled, layout, mode, dtype)
        expected = run(partial(three_layers, backend="reference", scale=scale), layout, mode, torch.float64)
        assert all(x.dtype == dtype for x in actual)
        tolerance = 3 * TOLERANCES[dtype]
        torch.testing.assert_close([x.double() for x in actual], expected, atol=tolerance, rtol=tolerance)


@pytest.mark.slow_if(lambda mode: mode in ("training", "autocast"))
@pytest.mark.parametrize("mode", ["training", "checkpointed", "autocast", "inference"])
def test_one_graph_equals_the_reference_at_every_length(mode):
    check_compiled("auto", mode, "aot_eager", LONG)


def test_bf16_inputs_and_a_given_scale_compile_under_autocast():
    check_compiled("auto", "autocast", "aot_eager", SHORT, torch.bfloat16, scale=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "mode"), [("triton", "checkpointed"), ("triton", "inference"), ("reference", "checkpointed")]
)
def test_the_other_backends_compile_to_one_graph(call, backend, mode):
    # A few queries and many. More lengths would take long in the interpreter.
    call(check_compiled, backend, mode, "aot_eager", [SHORT[0], decoding([0, 1], 130, causal=True)], torch.float16)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["checkpointed", "inference"])
def test_inductor_equals_the_reference_with_one_graph(mode):
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    # A cached graph would hide a change to the fake operators.
    with (
        inductor_config.patch(fx_graph_cache=False, compile_threads=1),
        autograd_config.patch(enable_autograd_cache=False),
    ):
        check_compiled("auto", mode, "inductor", LONG)


def test_spans_made_outside_the_compiled_function_do_not_recompile_it():
    compiled = compile_once(span_attention, "aot_eager")
    for layout in SHORT:
        inputs = make_inputs(layout, **SIZES)
        out = compiled(*(x.to(DEVICE) for x in inputs[:3]), layout.spans(DEVICE))
        assert_equals_reference({"out": out.cpu()}, layout, inputs)


def count_plans(backend, checkpointed):
    """How often one step of three layers plans its tiles."""
    torch.compiler.reset()
    recent_spans._recent.clear()
    model = partial(three_layers, backend=backend, checkpointed=checkpointed)
    module, name = (ops, "training_lists") if backend == "triton" else (tiled, "plan_tiles")
    with mock.patch.object(module, name, wraps=getattr(module, name)) as spy:
        run(torch.compile(model, backend="aot_eager", fullgraph=True), packed([9]))
    return spy.call_count


@pytest.mark.slow_if(lambda backend: backend == "triton")
@pytest.mark.parametrize(
    ("backend", "checkpointed", "plans"), [("torch", True, 1), ("triton", False, 1), ("triton", True, 2)]
)
def test_layers_share_their_plan(call, backend, checkpointed, plans):
    if (backend, DEVICE) == ("torch", "cuda"):
        pytest.skip("Only the CPU remembers the plans of the PyTorch path.")
    # Checkpointing may rebuild values of the graph for the backward pass.
    assert 1 <= call(count_plans, backend, checkpointed) <= plans


def count_lists_of_layers_compiled_apart():
    torch.compiler.reset()
    layout, attend = packed([9]), partial(span_attention, backend="triton")
    layer = torch.compile(partial(checkpoint, attend, use_reentrant=False), backend="aot_eager", fullgraph=True)
    q, k, v = (x.to(DEVICE).requires_grad_() for x in make_inputs(layout)[:3])
    with mock.patch.object(ops, "training_lists", wraps=ops.training_lists) as spy:
        for _ in range(2):
            spans = layout.spans(DEVICE)
            total = sum(layer(q, k, v, spans).sum() for _ in range(3))
            del spans
            total.backward()
    return spy.call_count


@pytest.mark.slow
def test_layers_that_are_compiled_apart_share_their_lists_in_the_backward_pass_too(with_triton):
    assert with_triton(count_lists_of_layers_compiled_apart) == 2


def test_ranges_overwritten_without_a_new_version_get_a_new_plan():
    buffer = torch.zeros(1, 3, 4, dtype=int, device=DEVICE)
    for end in (2, 5, 2):
        layout = Layout([3 * [(0, end, 0, 0)]], 6)
        inputs = make_inputs(layout)
        buffer.data.copy_(torch.tensor(layout.rows))
        out = ops.inference(*(x.to(DEVICE) for x in inputs[:3]), buffer, None, "torch")
        assert_equals_reference({"out": out.cpu()}, layout, inputs)


def test_eager_calls_go_around_the_operators():
    layout = packed([5])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for backend in ("torch", "no_grad"):
            attend(backend, layout, make_inputs(layout))
    namespaces = {event.name.partition("::")[0] for event in profile.events()}
    assert "aten" in namespaces
    assert "lit_dlm" not in namespaces


def check_operators(backend, layout, dtype, checks):
    q, k, v, d_out = (x.to(DEVICE).contiguous() for x in make_inputs(layout, dtype, **SIZES))
    ranges = layout.spans(DEVICE).ranges
    list_arguments = ranges, layout.key_length, dtype, q.shape[3]
    lists = ops.tile_lists(*list_arguments) if backend == "triton" else []
    results = ops.forward(q, k, v, ranges, lists, None, backend)
    calls = [
        (ops.inference, (q, k, v, ranges, 0.3, backend)),
        (ops.forward, (*(x.detach().requires_grad_() for x in (q, k, v)), ranges, lists, None, backend)),
        (ops.backward, (d_out, q, k, v, *results, ranges, lists, None, backend)),
        (ops.tile_lists, list_arguments),
    ]
    for operator, arguments in calls:
        torch.library.opcheck(operator, arguments, **checks)
        # opcheck may pass over strides on the CPU.
        with torch._subclasses.FakeTensorMode() as mode:
            fake = operator(*torch.utils._pytree.tree_map_only(torch.Tensor, mode.from_tensor, arguments))
        assert describe(fake) == describe(operator(*arguments))


def describe(results):
    """The dtype, sizes and strides of each result. An axis of size 1 may have any stride."""
    return [
        (x.dtype, x.storage_offset(), [(size, size > 1 and x.stride(axis)) for axis, size in enumerate(x.shape)])
        for x in ([results] if isinstance(results, torch.Tensor) else results)
    ]


@pytest.mark.slow_if(lambda backend: backend == "triton")
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_operators_pass_opcheck(call, backend):
    call(check_operators, backend, decoding([9, 3], 5, causal=True), torch.float16, {})


@pytest.mark.parametrize(
    ("backend", "name"),
    [("torch", "one token"), ("torch", "packed causal"), ("torch", "prefill chunk"), ("triton", "one token")],
)
def test_fake_results_have_the_strides_of_the_real_ones(call, backend, name):
    call(check_operators, backend, LAYOUTS[name], torch.float16, {"test_utils": "test_schema"})
