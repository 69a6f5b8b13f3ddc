"""A drafter's config.json in each layout, and the settings that the layout cannot express."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lit_dlm.methods.dlite.heads import MarkovHead, ParallelHead, SequentialHead
from lit_dlm.methods.dlite.layer_config import LayerConfig
from lit_dlm.methods.dlite.layouts.engines import served_name

Config = dict[str, Any]


class DrafterLayout(NamedTuple):
    """Its functions take a `DLiteDrafter`."""

    title: str
    #: What to change, each with whether it has to be.
    obstacles: Callable[[Any], dict[str, bool]]
    config: Callable[[Any], Config]
    #: A config file that trains a drafter without them.
    example: Callable[[Any], str]


def kind_of(model: Any) -> str:
    return "dspark" if isinstance(model.head, MarkovHead) else "dflash"


def _taps(model: Any) -> list[int]:
    taps = model.drafter.taps
    return [taps.layers[place] for place in taps.slots or taps.history]


def windows(model: Any) -> list[int | None]:
    """Each layer's, or None for all of the history."""
    whole = None if model.history == "all" else model.history
    limits = [(whole, model.drafter.reach(layer)[0]) for layer in range(model.layers)]
    return [min(filter(None, pair), default=None) for pair in limits]


def causality(model: Any) -> str:
    """Which layers are causal within a round: `none`, `all` or a `mixed` lot."""
    causal = [model.drafter.reach(layer)[1] for layer in range(model.layers)]
    return "all" if all(causal) else "mixed" if any(causal) else "none"


def _sliding_are_causal(model: Any) -> bool:
    """And no others."""
    return all(model.drafter.reach(layer)[1] == bool(size) for layer, size in enumerate(windows(model)))


def _shared_obstacles(model: Any) -> dict[str, bool]:
    return {
        "width must be the target's": model.drafter.sizes.width != model.backbone.transformer.config.hidden_size,
        "normalise_inputs must be false": model.normalise_inputs,
        "mask_token_id must be set": model.mask_token_id is None,
    }


def _own_mask(model: Any) -> dict[str, bool]:
    return {
        "mask_token_id must name another token, in place of the mask embedding that it came with": model.has_own_mask
    }


def _z_lab_obstacles(model: Any) -> dict[str, bool]:
    taps, last = _taps(model), model.backbone.transformer.config.num_hidden_layers - 1
    return {
        **_shared_obstacles(model),
        **(_own_mask(model) if kind_of(model) == "dspark" else {}),  # engines read that file only for DFlash
        "composition must be none": model.composition != "none",
        "head must be ParallelHead or MarkovHead": type(model.head) not in (ParallelHead, MarkovHead),
        # vLLM taps it before the final norm, and SGLang not at all.
        f"target_layers must leave out the last, {last}": last in taps,
        "target_layers must rise": taps != sorted(taps),
        "history must be all or within layer_config.sliding_window": len(set(windows(model)) - {None}) > 1,
        "layer_config.causal_layers must be none, all or the sliding ones": causality(model) == "mixed"
        and not _sliding_are_causal(model),
    }


def _speculators_obstacles(model: Any) -> dict[str, bool]:
    is_wrong = causality(model) == "all" and not _sliding_are_causal(model)
    return {
        **_z_lab_obstacles(model),
        **_own_mask(model),
        "layer_config.causal_layers must be none or the sliding ones": is_wrong,
    }


def _dlite_obstacles(model: Any) -> dict[str, bool]:
    return {
        **_shared_obstacles(model),
        **_own_mask(model),
        "composition must be sequence": model.composition != "sequence",
        "history must be 0": bool(model.history),
        "head must be SequentialHead": type(model.head) is not SequentialHead,
        "anchor_predicts must be false": model.anchor_predicts,
        "vocabulary_size must be left out": len(model.vocabulary) < model.backbone.vocab_size,
    }


def _qwen3(model: Any) -> Config:
    sizes, target, by_layer = model.drafter.sizes, model.backbone.transformer.config, windows(model)
    window, rope = next(filter(None, by_layer), None), (model.layer_config or LayerConfig()).rope(target)
    return {
        "model_type": "qwen3",
        "hidden_size": sizes.width,
        "intermediate_size": sizes.intermediate,
        "num_hidden_layers": model.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": sizes.eps,
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "max_position_embeddings": target.max_position_embeddings,
        "vocab_size": model.backbone.vocab_size,
        "attention_bias": False,
        "tie_word_embeddings": False,
        "layer_types": ["sliding_attention" if size else "full_attention" for size in by_layer],
        "use_sliding_window": bool(window),
        "sliding_window": window,
    }


def _dflash(model: Any) -> tuple[Config, Config]:
    """The layers' keys, and the drafter's. The engines differ on defaults, so all are written."""
    causal = causality(model)
    # The key holds for every layer. Without it the sliding ones are causal.
    layers = _qwen3(model) | ({} if causal == "mixed" else {"is_causal": causal == "all"})
    own = {
        "block_size": model.drafter.query_count,
        "sample_from_anchor": model.anchor_predicts,
        "mask_token_id": model.mask_token_id,
    }
    if kind_of(model) == "dspark":
        own |= {
            "markov_rank": model.head.rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": model.head.confidence != "none",
            "confidence_head_with_markov": model.head.confidence == "hidden_and_token",
        }
    return layers, own


def _z_lab(model: Any) -> Config:
    (layers, own), size = _dflash(model), len(model.vocabulary)
    inner = {"mask_token_id": model.mask_token_id, "target_layer_ids": _taps(model)}
    return {
        "architectures": ["Qwen3DSparkModel" if kind_of(model) == "dspark" else "DFlashDraftModel"],
        **layers,
        **own,
        **inner,
        **({"draft_vocab_size": size} if size < model.backbone.vocab_size else {}),
        "num_target_layers": model.backbone.transformer.config.num_hidden_layers,
        "dflash_config": inner,
    }


def _speculators(model: Any) -> Config:
    (layers, own), kind, target = _dflash(model), kind_of(model), model.backbone.transformer
    return {
        "architectures": ["DSparkDraftModel" if kind == "dspark" else "DFlashDraftModel"],
        "speculators_model_type": kind,
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": model.draft_length}],
            "verifier": {"name_or_path": served_name(model.target), "architectures": [type(target).__name__]},
        },
        "transformer_layer_config": layers,
        **own,
        "aux_hidden_state_layer_ids": [layer + 1 for layer in _taps(model)],
        "draft_vocab_size": len(model.vocabulary),
        "sliding_window_non_causal": causality(model) == "none",
    }


def _dlite(model: Any) -> Config:
    return {
        "architectures": ["DLiteDraftModel"],
        **_qwen3(model),
        "block_size": model.drafter.query_count,
        "num_target_layers": model.backbone.transformer.config.num_hidden_layers,
        "dlite_config": {
            "architecture_version": f"dlite_v{1 + model.anchor_position}",
            "model_role": "student",
            "chs_num_layers": model.drafter.slot_count,
            "target_layer_ids": _taps(model),
            "sequential_head": "rnn",
            "sequential_rank": model.head.rank,
            "mask_token_id": model.mask_token_id,
        },
    }


Z_LAB = DrafterLayout(
    "z-lab's layout", _z_lab_obstacles, _z_lab, lambda model: f"configs/baselines/{kind_of(model)}.yaml"
)
SPECULATORS = DrafterLayout("speculators' layout", _speculators_obstacles, _speculators, Z_LAB.example)
DLITE = DrafterLayout(
    "the DLite authors' layout", _dlite_obstacles, _dlite, lambda _: "configs/baselines/dlite_released.yaml"
)
