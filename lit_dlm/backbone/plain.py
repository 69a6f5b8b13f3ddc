"""The forward pass through transformers' own layers: for training, and for decoding on a GPU."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_dlm.backbone.families import TESTED_FAMILIES
from lit_dlm.backbone.layout import Layout


def plain_forward(
    transformer: PreTrainedModel, hidden: Tensor, layout: Layout, outputs: Tensor | None, layers: Sequence[int] | None
) -> Tensor:
    """As `Backbone.forward`, from embeddings."""
    run = _layer_by_layer if transformer.config.model_type in TESTED_FAMILIES else _whole_model
    wanted = slice(None) if outputs is None else outputs
    states = run(transformer.base_model, hidden[None], layout, wanted, (layers or ())[:-1])
    return states[-1] if layers is None else torch.stack(states, dim=1)


def separate_layers(transformer: PreTrainedModel) -> list[nn.Module]:
    """The layers that a pass only ever calls as a whole."""
    layers = list(getattr(transformer.base_model, "layers", ()))
    return layers[:-1] if transformer.config.model_type in TESTED_FAMILIES else layers


def _layer_by_layer(
    model: Any, hidden: Tensor, layout: Layout, wanted: Tensor | slice, inner: Sequence[int]
) -> list[Tensor]:
    positions, tapped = layout.positions[None], []
    rotary = model.rotary_emb(hidden, positions)
    shared = {"position_embeddings": rotary, "position_ids": positions, "attention_mask": None, "span_layout": layout}
    *earlier, last = model.layers
    if model.training or torch.compiler.is_compiling():
        # Made here, because a compiled layer that is checkpointed may not change the layout.
        for window in (None, getattr(model.config, "sliding_window", None)):
            layout.spans(window)
    for index, layer in enumerate(earlier):
        hidden = layer(hidden, **shared)
        if index in inner:
            tapped.append(hidden[0, wanted])
    # The other rows were needed only for their keys.
    hidden = (hidden + last.self_attn(last.input_layernorm(hidden), **shared)[0])[0, wanted]
    return [*tapped, model.norm(hidden + last.mlp(last.post_attention_layernorm(hidden)))]


def _whole_model(
    model: Any, hidden: Tensor, layout: Layout, wanted: Tensor | slice, inner: Sequence[int]
) -> list[Tensor]:
    tapped: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in inner:
            hooks.enter_context(model.layers[layer].register_forward_hook(lambda _, __, out: tapped.append(out)))
        output = model(inputs_embeds=hidden, position_ids=layout.positions[None], use_cache=False, span_layout=layout)
    return [states[0, wanted] for states in (*tapped, output.last_hidden_state)]
