"""The forward pass through transformers' own layers: for training, and for decoding on a GPU."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from lit_dlm.backbone.families import TESTED_FAMILIES
from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.scaling.layers import run_layer
from lit_dlm.backbone.scaling.sequences import own_rows


def plain_forward(
    transformer: PreTrainedModel, hidden: Tensor, layout: Layout, outputs: Tensor | None, layers: Sequence[int] | None
) -> Tensor:
    """As `Backbone.forward`, from embeddings."""
    run = _layer_by_layer if transformer.config.model_type in TESTED_FAMILIES else _whole_model
    wanted, own = slice(None) if outputs is None else outputs, own_rows(hidden.shape[0])
    positions, here = own.padded(layout.positions)[None], wanted if own.group is None else slice(None)
    layout = layout if own.group is None else layout.split(own)
    # Made here, because a layer that is compiled or checkpointed may not change the layout.
    if transformer.training or torch.compiler.is_compiling():
        for window in (None, getattr(transformer.config, "sliding_window", None)):
            layout.spans(window)
    states = run(transformer.base_model, own.padded(hidden)[None], positions, layout, here, (layers or ())[:-1])
    states = states if own.group is None else [own.gather(x)[wanted] for x in states]
    return states[-1] if layers is None else torch.stack(states, dim=1)


def separate_layers(transformer: PreTrainedModel) -> list[nn.Module]:
    """The layers that a pass only ever calls as a whole."""
    layers = list(getattr(transformer.base_model, "layers", ()))
    return layers[:-1] if transformer.config.model_type in TESTED_FAMILIES else layers


def repeated_layers(transformer: PreTrainedModel) -> list[nn.Module]:
    """`separate_layers`, or those that transformers would checkpoint, if a family keeps them under another name."""
    if hasattr(transformer.base_model, "layers"):
        return separate_layers(transformer)
    return [module for module in transformer.modules() if isinstance(module, GradientCheckpointingLayer)]


def _layer_by_layer(
    model: Any, hidden: Tensor, positions: Tensor, layout: Layout, wanted: Tensor | slice, inner: Sequence[int]
) -> list[Tensor]:
    rotary, tapped = model.rotary_emb(hidden, positions), []
    shared = {"position_embeddings": rotary, "position_ids": positions, "attention_mask": None}
    *earlier, last = model.layers
    for index, layer in enumerate(earlier):
        hidden = layer(hidden, **shared, span_layout=layout.of_layer(index))
        if index in inner:
            tapped.append(hidden[0, wanted])
    shared["span_layout"] = layout.of_layer(len(earlier))
    return [*tapped, run_layer(_last_layer, False, last, model.norm, hidden, wanted, shared)]


def _last_layer(last: Any, norm: nn.Module, hidden: Tensor, wanted: Tensor | slice, shared: dict[str, Any]) -> Tensor:
    """The other rows are needed only for their keys."""
    hidden = (hidden + last.self_attn(last.input_layernorm(hidden), **shared)[0])[0, wanted]
    return norm(hidden + last.mlp(last.post_attention_layernorm(hidden)))


def _whole_model(
    model: Any, hidden: Tensor, positions: Tensor, layout: Layout, wanted: Tensor | slice, inner: Sequence[int]
) -> list[Tensor]:
    tapped: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in inner:
            hooks.enter_context(model.layers[layer].register_forward_hook(lambda _, __, out: tapped.append(out)))
        output = model(inputs_embeds=hidden, position_ids=positions, use_cache=False, span_layout=layout)
    return [states[0, wanted] for states in (*tapped, output.last_hidden_state)]
