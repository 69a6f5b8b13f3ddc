"""The decoder's kernels, compiled for GPUs that need not be here. The model is on the meta device.

`python -m tests.kernels.decoder.test_decoder_compile` prints their registers, spills and shared memory.
"""

import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from lit_dlm_kernels.decoder import Options
from lit_dlm_kernels.triton_backend import configs
from tests.kernels.offline_compiler import SHARED_MEMORY, compiling_for

pytestmark = pytest.mark.slow

MULTIPROCESSORS = {80: 108, 89: 128, 90: 132}  # A100, RTX 4090, H100
QWEN3_8B = {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 151_936}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
ODD = {"model_type": "llama", "hidden_size": 576, "intermediate_size": 1000, "vocab_size": 49_153}
ODD |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 24, "attention_bias": True, "mlp_bias": True}
KERNELS = {"matmul", "residual_norm", "rotate", "attend", "merge_splits", "sum_parts", "argmax"}


@contextmanager
def decoder_for(architecture, config, dtype=torch.bfloat16, lora=False, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    from lit_dlm.backbone.decoders.gpu_layers import TritonDecoder
    from lit_dlm.backbone.lora import LoRA, add_adapters

    with (
        compiling_for(architecture) as kernels,
        mock.patch.object(configs, "multiprocessors", return_value=MULTIPROCESSORS[architecture]),
        torch.device("meta"),
    ):
        transformer = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, num_hidden_layers=1), dtype=dtype)
        if lora:
            add_adapters(transformer, LoRA(rank=4))
        with torch.inference_mode(), mock.patch("torch.autocast"):  # which the meta device lacks
            yield TritonDecoder(transformer, **settings), kernels


def run_pass(decoder, tokens, rows=1, pages=2, pool_size=4, offset=0):
    """With an odd `offset` the layout's tensors are not aligned to 16 bytes, like the parts of one upload."""
    from lit_dlm.backbone.kv.paged import PagedLayout
    from lit_dlm.backbone.kv.pages import PagePool

    def integers(*shape):
        return torch.empty(offset + torch.Size(shape).numel(), dtype=torch.int64)[offset:].view(shape)

    layout = PagedLayout(
        *(integers(tokens), integers(tokens, 4), integers(tokens)),
        *(PagePool(pool_size), integers(tokens), integers(rows, pages), integers(rows + 1), -(-tokens // rows), None),
    )
    hidden = decoder(decoder.embed(integers(tokens)), layout, None, None)
    decoder.most_likely(decoder.logits(hidden), banned=offset)


def compile_passes(architecture, config, widths, **settings):
    with decoder_for(architecture, config, **settings) as (decoder, kernels):
        for tokens in widths:
            run_pass(decoder, tokens)
        run_pass(decoder.for_prefill(), 300)
    return kernels


def assert_sound(kernels, architecture):
    assert {kernel.name for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel.shared_memory <= SHARED_MEMORY[architecture], kernel.constants
        assert not kernel.instructions & {"atom", "red"}, kernel.constants
        if kernel.name in ("matmul", "attend"):
            # Only one kind, at every width: the two may round differently.
            assert kernel.instructions & {"mma", "wgmma"} == {"wgmma" if architecture == 90 else "mma"}


@pytest.mark.parametrize(("architecture", "widths"), [(90, (1, 32, 64, 128)), (80, (128,)), (89, (128,))])
def test_qwen3_8b_compiles_to_pipelined_kernels_that_fit(with_compiler, architecture, widths):
    kernels = with_compiler(compile_passes, architecture, QWEN3_8B, widths)
    assert_sound(kernels, architecture)
    for kernel in kernels:
        assert kernel.spilled_bytes <= (0 if (architecture, kernel.name) == (90, "matmul") else 128), (
            kernel.name,
            kernel.constants,
        )
        if kernel.name in ("matmul", "attend"):
            assert set(re.findall(r"cp\.async\.c[ag]\.\S+ \[.*\], \[.*\], (\w+)", kernel.ptx)) & {"16", "0x10"}
        if kernel.name == "matmul" and architecture == 90:
            assert 2 * (kernel.shared_memory + 1024) <= 228 * 1024, "Two programs must fit a multiprocessor."


@pytest.mark.parametrize("architecture", [90, 89])
def test_8_bit_weights_compile(with_compiler, architecture):
    assert_sound(with_compiler(compile_passes, architecture, QWEN3_8B, (128,), int8=True), architecture)


def test_odd_shapes_biases_and_adapters_compile_in_fp16_and_wait_for_the_kernel_before(with_compiler):
    settings = {"dtype": torch.float16, "lora": True, "options": Options(overlap=True)}
    kernels = with_compiler(compile_passes, 90, ODD, (128,), **settings)
    assert_sound(kernels, 90)
    for kernel in kernels:
        before, wait, _ = kernel.ptx.partition("griddepcontrol.wait")
        assert wait, kernel.name
        assert not re.search(r"st\.global|cp\.async", before), kernel.name
        assert "ld.global" not in before or kernel.name == "residual_norm"  # which reads its weight


def count_kernels_before_and_after_other_passes():
    with decoder_for(90, QWEN3_8B) as (decoder, kernels):
        run_pass(decoder, 7)
        run_pass(decoder.for_prefill(), 7)
        before = len(kernels)
        for tokens, rows, pages, pool_size in [(1, 1, 1, 1), (16, 16, 16, 40_000), (9, 3, 129, 77)]:
            for variant in (decoder, decoder.for_prefill()):
                run_pass(variant, tokens, rows, pages, pool_size, offset=1)
        return before, len(kernels)


def test_other_lengths_rows_pools_and_addresses_compile_nothing_new(with_compiler):
    before, after = with_compiler(count_kernels_before_and_after_other_passes)
    assert after == before


def compile_tree_attention(architecture):
    from lit_dlm_kernels.decoder.attention import PagedAttention, Rows

    q, keys = (torch.zeros(*shape, 128, dtype=torch.bfloat16) for shape in ((4, 32), (8, 64)))
    table, starts, ranges, bits = (torch.zeros(shape, dtype=torch.int64) for shape in ((1, 1), 2, (4, 4), 4))
    with compiling_for(architecture) as kernels:
        PagedAttention(Rows(table, starts, 4, 64), q, 16, Options())(q, keys, keys, ranges, 1.0, bits)
    return kernels


def test_attention_over_a_tree_compiles(with_compiler):
    attend, _ = with_compiler(compile_tree_attention, 90)
    assert "wgmma" in attend.instructions


def print_table():
    print("| Kernel | Constants | Architecture | Registers | Spilled bytes | Shared KiB |\n|---|---|---|---|---|---|")
    for architecture in (90, 80, 89):
        for kernel in compile_passes(architecture, QWEN3_8B, (32, 128)):
            shown = [name for name in ("OUTPUTS0", "INPUTS", "TOKEN_TILE", "SPLITS") if name in kernel.constants]
            constants = ", ".join(f"{name} {kernel.constants[name]}" for name in shown)
            usage = kernel.registers, kernel.spilled_bytes, kernel.shared_memory // 1024
            print("|", " | ".join(map(str, (f"`{kernel.name}`", constants, f"sm_{architecture}", *usage))), "|")


if __name__ == "__main__":
    print_table()
