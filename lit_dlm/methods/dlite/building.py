"""From a drafter's settings and its target's config to a network. `settings` has the drafter's as attributes."""

from typing import Any

from transformers import PreTrainedConfig

from lit_dlm.errors import require
from lit_dlm.methods.dlite.heads import HeadSizes
from lit_dlm.methods.dlite.layers import Sizes
from lit_dlm.methods.dlite.network import DraftNetwork, Taps
from lit_dlm.methods.dlite.recipes import Distillation


def drafter_window(settings: Any, target: PreTrainedConfig) -> int:
    return target.max_position_embeddings if settings.history == "all" else settings.history


def draft_vocabulary_size(settings: Any, target: PreTrainedConfig) -> int:
    return min(settings.vocabulary_size or target.vocab_size, target.vocab_size)


def choose_taps(settings: Any, target: PreTrainedConfig) -> Taps:
    depth, count = target.num_hidden_layers, 0 if settings.composition == "none" else settings.feature_count
    require(
        count <= depth, f"feature_count is {count}, but the target has only {depth} layers: set it to {depth} or less."
    )
    return Taps.spread(depth, count, with_history=bool(settings.history) or isinstance(settings.recipe, Distillation))


def layer_sizes(settings: Any, target: PreTrainedConfig) -> Sizes:
    heads, width = target.num_attention_heads, settings.width or target.hidden_size
    head_dim = getattr(target, "head_dim", None) or target.hidden_size // heads
    if width == target.hidden_size:
        return Sizes(width, heads, getattr(target, "num_key_value_heads", heads), head_dim, target.intermediate_size)
    heads = max(1, width // head_dim)
    return Sizes(width, heads, heads, head_dim, target.intermediate_size * width // target.hidden_size)


def build_network(settings: Any, target: PreTrainedConfig, window: int) -> DraftNetwork:
    sizes = layer_sizes(settings, target)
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
    )
