"""The time of one decoding step, by its tokens, context and batch: from the host's plan to the tokens read back."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.measuring import Comparison, Contender, take_turns
from benchmarks.parts.compiled_peer import CompiledTransformers
from benchmarks.subjects import Subject, check_graphs
from lit_dlm import Sampler
from lit_dlm.backbone.decoders import Decoder
from lit_dlm.backbone.decoders.gpu import gpu_decoder
from lit_dlm.backbone.kv.cache import Pass, Segment, lay_out_segments
from lit_dlm.backbone.kv.paged import PagedCache
from lit_dlm.backbone.kv.pages import PagePool, pages_for
from lit_dlm.engine.stepping.launcher import Launcher
from lit_dlm_kernels.decoder import Options

TARGET_MS, TARGET_TOKENS = 6.3, 32


class Shape(NamedTuple):
    batch: int
    tokens: int  # of each row
    context: int

    def __str__(self) -> str:
        return f"A step of {self.tokens} token(s), context {self.context:,}, batch {self.batch}"


SHAPES = [
    *(Shape(1, tokens, context) for context in (128, 8192) for tokens in (1, 8, 32, 64)),
    *(Shape(batch, tokens, 128) for batch in (8, 64) for tokens in (1, 8, 32, 64)),
    # Qwen3-8B's keys of 64 rows of 8,192 tokens would take 77 GB.
    *(Shape(batch, tokens, 8192) for batch, tokens in ((8, 1), (8, 8), (8, 32), (8, 64), (32, 1), (32, 8))),
]
# Each costs a compilation, and the peer's cache is a second one.
COMPILED_SHAPES = [shape for shape in SHAPES if shape.batch == 1 or (shape.tokens == 1 and shape.batch != 32)]
SMALL_SHAPES = [Shape(1, 4, 70), Shape(2, 1, 8)]


class Step:
    """Every row reads its new tokens causally, and gets the most likely token after each."""

    def __init__(self, subject: Subject, decoder: Decoder, cache: PagedCache, shape: Shape) -> None:
        self.backbone, self.decoder, self.cache, self.shape = subject.backbone, decoder, cache, shape
        self.launch, self.token_ids = Launcher(self.backbone.device, Sampler()), subject.tokens(shape.tokens)
        self.launch.bind(cache, decoder)
        self.launch.batch_size = shape.batch
        self.logits = torch.empty(0)

    def __call__(self) -> None:
        batch, tokens, context = self.shape
        with self.backbone.inference(self.decoder):
            segments = [Segment.block_causal(slot, context, self.token_ids) for slot in range(batch)]
            outputs = torch.arange(batch * tokens).view(batch, tokens)
            best, self.logits = self.launch(self._pass, lay_out_segments(self.cache, segments), outputs)
            best.tolist()
        check_graphs(self.launch)

    def _pass(self, inputs: Pass, outputs: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.backbone.logits(self.backbone(*inputs, outputs.flatten())).unflatten(0, outputs.shape)
        return logits.argmax(-1), logits[:, -1, :256]


@torch.inference_mode()
def filled_cache(subject: Subject, shape: Shape) -> PagedCache:
    """With random keys: a GPU multiplies zeros at a higher clock."""
    config, length = subject.stock.config, shape.context + shape.tokens
    cache = PagedCache(PagePool(shape.batch * pages_for(length)), shape.batch)
    for slot in range(shape.batch):
        cache.claim(slot, [0, length - 1])
    like = subject.backbone.token_embeddings.new_empty(0, config.num_key_value_heads, config.head_dim)
    for layer in range(config.num_hidden_layers):
        for stored in cache.pool.storage(layer, like):
            stored.normal_()
    return cache


def against_plain(subject: Subject, shapes: Sequence[Shape], rounds: int) -> Iterator[Comparison]:
    """The plain path has CUDA graphs too."""
    decoders, floor = {"ours": subject.fused_decoder(), "plain": subject.backbone.decoder("plain")}, None
    for shape in shapes:
        floor = floor or statistics.median(take_turns(rounds, {"read": subject.weight_reader()})["read"])
        cache = filled_cache(subject, shape)
        found = take_turns(
            rounds, {name: Step(subject, one, cache, shape) for name, one in decoders.items()}, warm_up=2
        )
        del cache
        note = f"Reading the weights takes {floor:.3g} ms"
        if subject.name == "Qwen3-8B" and shape.batch * shape.tokens <= TARGET_TOKENS and shape.context == 128:
            note += f". The H100 target is {TARGET_MS} ms" + ", missed" * (statistics.median(found["ours"]) > TARGET_MS)
        yield Comparison(str(shape), "the plain path", "ms", *found.values(), note=note)


def against_compiled(subject: Subject, shapes: Sequence[Shape], rounds: int) -> Iterator[Comparison]:
    peer = CompiledTransformers(subject.stock)
    for shape in shapes:
        ours = Step(subject, subject.fused_decoder(), filled_cache(subject, shape), shape)
        found = take_turns(rounds, {"ours": ours, "theirs": peer.step(*shape)}, warm_up=2)
        del ours
        yield Comparison(str(shape), "compiled transformers", "ms", *found.values())


#: Dependent launch is last, because a race in it could hang the device.
VARIANTS = {
    "8-bit weights": (True, Options()),
    "cuBLAS's matmuls": (False, Options(triton_matmuls=False)),
    "dependent launch": (False, Options(overlap=True)),
}


def variants(subject: Subject, shape: Shape, rounds: int) -> Iterator[Comparison]:
    """The Triton decoder's options against its default."""
    cache = filled_cache(subject, shape)
    default = Step(subject, subject.fused_decoder(), cache, shape)
    for name, (int8, options) in VARIANTS.items():
        decoder = gpu_decoder(subject.backbone.transformer, lora_scale=1, int8=int8, backend="auto", options=options)
        if decoder is None:
            raise RuntimeError(f"There is no Triton decoder with {name}.")
        other, same = Step(subject, decoder, cache, shape), []

        def compare(other: Step = other, same: list[bool] = same) -> None:
            same.append(torch.equal(other.logits, default.logits))

        contenders: dict[str, Contender] = {"other": other, "default": default, "compare": compare}
        found = take_turns(rounds, contenders, warm_up=2)
        note = f"The default's bits in {sum(same)} of {len(same)} steps"
        yield Comparison(f"{shape}, with {name}", "the default", "ms", found["other"], found["default"], note=note)
