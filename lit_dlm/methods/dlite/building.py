"""From a drafter's settings and its target's config to a network. `settings` has the drafter's as attributes."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, Qwen3Config
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lit_dlm.errors import UserError, require
from lit_dlm.methods.dlite.heads import HeadSizes
from lit_dlm.methods.dlite.layer_config import LayerConfig
from lit_dlm.methods.dlite.layers import Rope, Sizes
from lit_dlm.methods.dlite.network import DraftNetwork, Taps
from lit_dlm.methods.dlite.recipes import Distillation


def drafter_window(settings: Any, target: PreTrainedConfig) -> int:
    return target.max_position_embeddings if settings.history == "all" else settings.history


def draft_vocabulary_size(settings: Any, target: PreTrainedConfig) -> int:
    return min(settings.vocabulary_size or target.vocab_size, target.vocab_size)


def choose_mask_token(tokenizer: PreTrainedTokenizerBase, rows: int) -> int:
    """A row of the target's embeddings that an anchor will hardly be: a spare one, if it has any."""
    spare = len(tokenizer) if len(tokenizer) < rows else None
    choices = (spare, tokenizer.mask_token_id, tokenizer.unk_token_id, tokenizer.pad_token_id, rows - 1)
    return next(token for token in choices if token is not None and token < rows)


def choose_taps(settings: Any, target: PreTrainedConfig) -> Taps:
    depth, has_slots = target.num_hidden_layers, settings.composition != "none"
    with_history = bool(settings.history) or isinstance(settings.recipe, Distillation)
    if settings.target_layers == "even":
        count = settings.feature_count * has_slots
        _check_count(count, depth, f"the target has only {depth} layers")
        return Taps.spread(depth, count, with_history=with_history)
    named = _named_layers(settings.target_layers, settings.feature_count, depth)
    return Taps.of(depth, named, with_history=with_history) if has_slots else Taps.for_history(depth, named)


def _named_layers(layers: Any, count: int, depth: int) -> list[int]:
    if layers == "dlite":
        _check_count(count, depth, f"the target has only {depth} layers")
        return [0, *_evenly(1, depth - 2, count - 2), depth - 1][-count:]
    if layers == "dflash":
        require(depth >= 4, f"target_layers dflash needs a target of 4 layers or more, not {depth}: list the layers.")
        _check_count(count, depth - 3, f"target_layers dflash has only the layers 1 to {depth - 3}")
        return _evenly(1, depth - 3, count)
    is_list = isinstance(layers, list | tuple) and layers and all(layer in range(depth) for layer in layers)
    require(
        is_list and len(set(layers)) == len(layers),
        f"target_layers must be even, dlite, dflash, or different layers from 0 to {depth - 1}, not {layers}.",
    )
    return list(layers)


def _evenly(first: int, last: int, count: int) -> list[int]:
    if count == 1:
        return [(first + last + 1) // 2]
    return [round(first + (last - first) * index / (count - 1)) for index in range(count)]


def _check_count(count: int, most: int, cause: str) -> None:
    require(count <= most, f"feature_count is {count}, but {cause}: set it to {most} or less.")


def reading_of(settings: Mapping[str, Any], target: PreTrainedConfig) -> dict[str, Any]:
    """What the weights are trained for and their shapes do not tell. `settings` are JSON, with defaults left out."""
    layers = LayerConfig(**(settings.get("layer_config") or {}).get("init_args", {}))
    taps, depth = settings.get("target_layers", "even"), target.num_hidden_layers
    if taps != "even":
        taps = _named_layers(taps, settings["feature_count"], depth)
    defaults = {"normalise_inputs": True, "mask_token_id": None, "anchor_position": 1, "anchor_predicts": False}
    return {
        "target_layers": taps,
        **{name: settings.get(name, default) for name, default in defaults.items()},
        "layer_config.rope_parameters": layers.rope(target),
        "layer_config.rms_norm_eps": layers.rms_norm_eps,
        "layer_config.sliding_layers": list(layers.sliding_layers),
        "layer_config.causal_layers": list(layers.causal_layers),
    }


def layer_sizes(settings: Any, target: PreTrainedConfig) -> Sizes:
    given = settings.layer_config or LayerConfig()
    heads, width = target.num_attention_heads, settings.width or target.hidden_size
    head_dim = given.head_dim or getattr(target, "head_dim", None) or target.hidden_size // heads
    kv_heads = getattr(target, "num_key_value_heads", heads)
    if width != target.hidden_size:
        heads = kv_heads = max(1, width // head_dim)
    heads, kv_heads = given.num_attention_heads or heads, given.num_key_value_heads or kv_heads
    require(heads % kv_heads == 0, f"layer_config.num_key_value_heads is {kv_heads}, which does not divide {heads}.")
    require(head_dim % 2 == 0, f"layer_config.head_dim must be even, not {head_dim}.")
    # A mixture of experts may have no dense MLP to go by.
    intermediate = getattr(target, "intermediate_size", 3 * target.hidden_size) * width // target.hidden_size
    return Sizes(width, heads, kv_heads, head_dim, given.intermediate_size or intermediate, given.rms_norm_eps)


def build_rope(settings: Any, target: PreTrainedConfig, head_dim: int) -> Rope:
    rope = (settings.layer_config or LayerConfig()).rope(target)
    if rope["rope_type"] == "default":
        return Rope(rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim))
    try:
        config = Qwen3Config(
            head_dim=head_dim, rope_parameters=rope, max_position_embeddings=target.max_position_embeddings
        )
        return Rope(*ROPE_INIT_FUNCTIONS[rope["rope_type"]](config))
    except KeyError as error:
        raise UserError(f"layer_config.rope_parameters is not whole: {error}") from error


def build_network(settings: Any, target: PreTrainedConfig, window: int) -> DraftNetwork:
    sizes, layers = layer_sizes(settings, target), settings.layer_config or LayerConfig()
    limited = [*layers.sliding_layers, *layers.causal_layers]
    require(
        all(layer in range(settings.layers) for layer in limited),
        f"layer_config names the draft layers {limited}, but they go from 0 to {settings.layers - 1}.",
    )
    require(
        settings.composition == "none" or not limited,
        "layer_config.sliding_layers and layer_config.causal_layers need composition none.",
    )
    require(settings.anchor_position in (0, 1), f"anchor_position must be 0 or 1, not {settings.anchor_position}.")
    head = HeadSizes(sizes.width, target.hidden_size, target.vocab_size, draft_vocabulary_size(settings, target))
    return DraftNetwork(
        target_width=target.hidden_size,
        sizes=sizes,
        depth=settings.layers,
        draft_length=settings.draft_length,
        taps=choose_taps(settings, target),
        composition=settings.composition,
        window=window,
        head=settings.head.build(head),
        rope=build_rope(settings, target, sizes.head_dim),
        layer_config=layers,
        normalises=settings.normalise_inputs,
        has_mask=settings.mask_token_id is not None,
        anchor_position=settings.anchor_position,
        anchor_predicts=settings.anchor_predicts,
    )
