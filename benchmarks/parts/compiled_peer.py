"""transformers at its fastest: a static cache, compiled layers and, on CUDA, one graph for the step.

Each layer is compiled by itself, as one compilation then serves them all. The whole model would take minutes a shape.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.measuring import Contender
from benchmarks.subjects import sharing_weights
from lit_dlm.engine.stepping import graphs


class LayerCache:
    """One layer's part of a static cache."""

    def __init__(self, keys: Tensor, values: Tensor, index: Tensor) -> None:
        self.keys, self.values, self.index = keys, values, index

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.index, k), self.values.index_copy_(2, self.index, v)


class CompiledTransformers:
    def __init__(self, stock: PreTrainedModel) -> None:
        self.stock = sharing_weights(stock)
        layers = self.stock.model.layers
        for layer in layers:
            layer.self_attn.layer_idx = 0  # or each would be compiled apart
        self.forward = torch.compile(type(layers[0]).forward, dynamic=False)
        # transformers renamed this within the versions that we support.
        self.cache_name = "cache" if "cache" in inspect.signature(layers[0].forward).parameters else "past_key_values"

    @torch.inference_mode()
    def step(self, batch: int, tokens: int, context: int) -> Contender:
        """A step of `tokens` in each row, over random keys, with the most likely token after each."""
        stock, config, device = self.stock, self.stock.config, self.stock.device
        positions, length = torch.arange(context, context + tokens, device=device), -(-(context + tokens) // 8) * 8
        mask = (torch.arange(length, device=device) <= positions[:, None]).expand(batch, 1, -1, -1)
        size = batch, config.num_key_value_heads, length, config.head_dim
        caches = [
            LayerCache(*(torch.randn(size, device=device, dtype=stock.dtype) for _ in "kv"), positions)
            for _ in stock.model.layers
        ]

        def run(token_ids: Tensor) -> Tensor:
            hidden = stock.model.embed_tokens(token_ids.to(device))
            shared = {"attention_mask": mask, "position_embeddings": stock.model.rotary_emb(hidden, positions[None])}
            with torch._dynamo.config.patch(recompile_limit=128):
                for layer, cache in zip(stock.model.layers, caches, strict=True):
                    hidden = self.forward(layer, hidden, **shared, **{self.cache_name: cache})
            return stock.lm_head(stock.model.norm(hidden)).argmax(-1)

        inputs = (torch.randint(config.vocab_size, (batch, tokens)),)
        graph = graphs.Graph(run, inputs, device, []) if graphs.can_record(device) else None

        @torch.inference_mode()
        def contender(run: Any = run) -> None:  # `run` keeps the caches alive, which the graph only points to
            (run(*inputs) if graph is None else graph(inputs)).tolist()

        return contender
