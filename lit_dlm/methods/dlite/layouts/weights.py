"""A drafter's weights under the names that z-lab's, speculators' and DLite's layouts share, and back."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lit_dlm.backbone.model import Backbone
from lit_dlm.errors import require
from lit_dlm.methods.dlite.network import DraftNetwork

FOREIGN = "foreign."
#: Our modules' names, and theirs. Where they have two, ours holds the rows of the first and then of the second.
IN_A_LAYER = {
    "attention_norm": ["input_layernorm"],
    "mlp_norm": ["post_attention_layernorm"],
    "q_norm": ["self_attn.q_norm"],
    "k_norm": ["self_attn.k_norm"],
    "q": ["self_attn.q_proj"],
    "kv": ["self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
ELSEWHERE = {
    "norm": "norm",
    "from_history": "fc",
    "history_norm": "hidden_norm",
    "slot_norm": "context_norm",
    "head.bias": "markov_head.markov_w2",
    "head.confidence": "confidence_head.proj",
    "head.gates": "sequential_head.state_proj",
    "head.mix": "sequential_head.state_hidden_mlp",
    "head.out": "sequential_head.output_proj",
}
DEPTHS = "layer_depth_embedding.weight"


def to_foreign(network: DraftNetwork, target: Backbone, vocabulary: Tensor) -> dict[str, Tensor]:
    """All but the mask's embedding, which is a row of the target's."""
    state = network.state_dict()
    weights: dict[str, Tensor] = {}
    for ours, theirs in _names(network).items():
        weights |= zip(theirs, state[ours].chunk(len(theirs)), strict=True)
    if network.slot_count:
        rows = state["depth_embedding"]
        weights[DEPTHS] = rows.new_zeros(target.transformer.config.num_hidden_layers, rows.shape[1])
        weights[DEPTHS][_slot_layers(network)] = rows
    if len(vocabulary) < target.vocab_size:
        weights["d2t"] = vocabulary - torch.arange(len(vocabulary))
        weights["t2d"] = torch.isin(torch.arange(target.vocab_size), vocabulary)
        weights["lm_head.weight"] = _head(target)[vocabulary]
    return weights


def is_foreign(stored: Mapping[str, Tensor]) -> bool:
    return any(name.startswith(FOREIGN) for name in stored)


def check_target(name: str, stored: Mapping[str, Tensor], target: Backbone) -> None:
    """The layouts have no fingerprint of the target, only its sizes."""
    config = target.transformer.config
    sizes = {"hidden size": config.hidden_size, "vocabulary": target.vocab_size, "depth": config.num_hidden_layers}
    for (what, size), stated in zip(sizes.items(), stored[FOREIGN + "target_shape"].tolist(), strict=True):
        require(stated in (0, size), f"{name} is for a target whose {what} is {stated}, and this one's is {size}.")
    require(
        stored.get(FOREIGN + "last_tap_before_norm") != config.num_hidden_layers - 1,
        f"{name} reads the target's last layer before its final norm, which we cannot run.",
    )


def from_foreign(
    name: str, stored: Mapping[str, Tensor], network: DraftNetwork, target: Backbone, mask_token_id: int
) -> dict[str, Tensor]:
    """The state of a `DLiteDrafter`. A weight that has no place in it keeps its name, and is unexpected there."""
    weights = {key.removeprefix(FOREIGN): weight for key, weight in stored.items()}
    for unused in ("target_shape", "last_tap_before_norm", "t2d", "verifier_lm_head.weight", "verifier_norm.weight"):
        weights.pop(unused, None)
    own = {}
    for ours, theirs in _names(network).items():
        missing = [key for key in theirs if key not in weights]
        require(not missing, f"{name} lacks the weight {' and '.join(missing)}.")
        parts = [weights.pop(key) for key in theirs]
        require(len({part.shape for part in parts}) == 1, f"In {name}, {' and '.join(theirs)} differ in shape.")
        own[ours] = torch.cat(parts)
    if network.slot_count and DEPTHS in weights:
        depths, layers = weights.pop(DEPTHS), _slot_layers(network)
        require(len(depths) > max(layers), f"In {name}, {DEPTHS} has no row for layer {max(layers)}.")
        own["depth_embedding"] = depths[layers]

    offsets = weights.pop("d2t", torch.zeros(target.vocab_size)).long()
    vocabulary = torch.arange(len(offsets)) + offsets
    require(
        len(vocabulary.unique()) == len(vocabulary) and 0 <= vocabulary.min() <= vocabulary.max() < target.vocab_size,
        f"{name} has a d2t that does not lead to different tokens of the target.",
    )
    require(
        len(vocabulary) < target.vocab_size or not offsets.any(), f"{name} has a d2t that only reorders the tokens."
    )
    embeddings = weights.pop("embed_tokens.weight", None)
    table = target.token_embeddings if embeddings is None else embeddings
    own["mask_embedding"] = weights.pop("mask_embedding", table[mask_token_id : mask_token_id + 1]).flatten()
    if embeddings is not None:
        _check_same(name, "embed_tokens", embeddings, target.token_embeddings, but=mask_token_id)
    if (head := weights.pop("lm_head.weight", None)) is not None:
        _check_same(name, "lm_head", head, _head(target)[vocabulary])
    state = {f"drafter.{key}": weight for key, weight in own.items()}
    return {**weights, **state, "vocabulary": vocabulary}


def _names(network: DraftNetwork) -> dict[str, list[str]]:
    """Of the modules' weights that have a place in the layouts."""
    kind = "markov_head.markov_w1" if hasattr(network.head, "bias") else "sequential_head.prev_token_embedding"
    modules = {ours: [theirs] for ours, theirs in {**ELSEWHERE, "head.embedding": kind}.items()}
    for layer in range(len(network.layers)):
        prefix = f"layers.{layer}."
        modules |= {prefix + ours: [prefix + one for one in theirs] for ours, theirs in IN_A_LAYER.items()}
    parts = {name: name.rpartition(".") for name in network.state_dict()}
    return {
        name: [f"{theirs}.{last}" for theirs in modules[module]]
        for name, (module, _, last) in parts.items()
        if module in modules and (network.window or module not in ("from_history", "history_norm"))
    }


def _slot_layers(network: DraftNetwork) -> list[int]:
    return [network.taps.layers[place] for place in network.taps.slots]


def _head(target: Backbone) -> Tensor:
    return target.transformer.get_output_embeddings().weight.detach()


def is_close(theirs: Tensor, ours: Tensor) -> bool:
    return theirs.shape == ours.shape and bool(_close_rows(theirs, ours))


def _close_rows(theirs: Tensor, ours: Tensor) -> Tensor:
    """Within the rounding of bf16, or of fp16 near 0."""
    return torch.isclose(theirs.float(), ours.float(), rtol=2**-7, atol=1e-7).all(-1)


def _check_same(name: str, what: str, theirs: Tensor, ours: Tensor, but: int | None = None) -> None:
    refusal = f"The {what} of {name} is not this target's. It was trained for another, or trains a table of its own."
    require(theirs.shape == ours.shape, refusal)
    rows = zip(theirs.split(4096), ours.split(4096), strict=True)
    close = torch.cat([_close_rows(*pair) for pair in rows])
    require(set((~close).nonzero()[:, 0].tolist()) <= {but}, refusal)
