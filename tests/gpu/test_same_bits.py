"""Through the whole engine, the Triton decoder gives a token the same logits in any company, bit for bit.

These run in bf16 on a GPU, and in fp16 in the interpreter if there is none.
"""

from contextlib import ExitStack
from itertools import cycle
from unittest import mock

import pytest
import torch

from lit_dlm import Sampler
from lit_dlm.backbone.decoders import gpu
from lit_dlm.engine.scheduling import groups
from lit_dlm.engine.session import Session
from lit_dlm.methods.dlite import DraftSampler
from lit_dlm.methods.sigma import SpeculativeSampler
from tests.kernels.decoder.test_decoder_kernels import exact_dots
from tests.kernels.harness import DEVICE
from tests.methods.dlite.drafters import script
from tests.methods.every_method import METHODS
from tests.tiny import random_tokens

HAS_GPU = DEVICE == "cuda"
# On a GPU, sums as long as a real model's, which are split.
WIDE = {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128, "initializer_range": 0.03}
CONFIG, LENGTHS, NEW = (WIDE, (70, 600, 5, 64), 48) if HAS_GPU else ({"num_hidden_layers": 1}, (62, 3), 5)
PROMPTS = [random_tokens(length) for length in LENGTHS]


def answer(model, engine, prompts):
    """The tokens, and every row of logits as bytes. A graph's replay would not show its logits."""
    rows, logits = set(), model.backbone.logits

    def watched(hidden):
        found = logits(hidden)
        rows.update(row.numpy().tobytes() for row in found.cpu())
        return found

    with mock.patch.object(model.backbone, "logits", logits if engine.sampler.cuda_graphs else watched):
        return [result.token_ids for result in Session(engine).generate_all(prompts)], rows


def check(name, folder):
    model = METHODS[name](folder, CONFIG).eval().to(DEVICE)
    model.backbone.cast_weights(torch.bfloat16 if HAS_GPU else torch.float16)
    model.codec.stop_token_ids = ()
    with ExitStack() as patches:
        if not HAS_GPU:
            patches.enter_context(exact_dots())
            patches.enter_context(mock.patch.object(gpu, "runs_triton", return_value=True))
            patches.enter_context(mock.patch("lit_dlm.backbone.decoders.gpu_check.check_decoder"))
        assert type(model.backbone.decoder()).__name__ == "TritonDecoder"
        plain = Sampler(max_new_tokens=NEW, cuda_graphs=False)
        alone = [answer(model, model.loop(plain, 1), [prompt]) for prompt in PROMPTS]
        expected, bits = [tokens for [tokens], _ in alone], set().union(*(rows for _, rows in alone))
        assert len(bits) == NEW * len(PROMPTS)

        if name == "dlite":  # an untrained drafter would have none of its drafts accepted
            texts, stepper = [a + b for a, b in zip(PROMPTS, expected, strict=True)], model.stepper
            model.stepper = lambda sampler: script(stepper(sampler), texts, cycle([2, 4, 0]))
        patches.enter_context(mock.patch.object(groups, "PREFILL_CHUNK", 40))
        kind = {"autoregressive": Sampler, "dlite": DraftSampler, "sigma": SpeculativeSampler}[name]
        engine = model.loop(kind(max_new_tokens=NEW, cuda_graphs=False), len(PROMPTS))
        for _ in ("cold", "from the prefix cache"):
            found, rows = answer(model, engine, PROMPTS)
            assert (found, len(bits - rows)) == (expected, 0)
        if HAS_GPU:
            assert answer(model, model.loop(kind(max_new_tokens=NEW), len(PROMPTS)), PROMPTS)[0] == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["autoregressive", "dlite", "sigma"])
def test_same_bits_in_a_batch_in_other_chunks_after_reuse_and_under_speculation(name, with_triton, tmp_path):
    with_triton(check, name, tmp_path)
