"""Which model families span attention can serve."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from lit_dlm.backbone.attention import use_span_attention
from lit_dlm.backbone.layout import Layout
from lit_dlm.errors import UserError

TESTED_FAMILIES = ("llama", "ministral3", "mistral", "qwen2", "qwen3")


def check_config(config: PreTrainedConfig) -> None:
    """Refuse what the config alone gives away, before any weights are fetched."""
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if other_layers:
        raise _refusal(config, f"it has {' and '.join(sorted(other_layers))} layers")
    if getattr(config, "attn_logit_softcapping", None) or getattr(config, "final_logit_softcapping", None):
        raise _refusal(config, "it caps its logits")
    heads = getattr(config, "num_attention_heads", 1)
    if heads % (getattr(config, "num_key_value_heads", None) or 1):
        raise _refusal(config, f"num_key_value_heads does not divide its {heads} attention heads")
    if getattr(config, "quantization_config", None):
        raise _refusal(config, "this checkpoint is quantised")


def adopt(transformer: PreTrainedModel) -> None:
    """Switch a model to span attention. A family without tests of its own must first reproduce its logits."""
    config = transformer.config
    check_config(config)
    if config.model_type in TESTED_FAMILIES:
        use_span_attention(transformer)
        return
    check_layers(transformer)
    _switch_and_compare(transformer.eval())


def check_layers(transformer: PreTrainedModel) -> None:
    """Refuse what its modules give away. They may be on the meta device."""
    config = transformer.config
    if getattr(transformer, "_is_stateful", False):
        raise _refusal(config, "it has recurrent layers")
    if any(name.endswith("sinks") for name, _ in transformer.named_parameters()):
        raise _refusal(config, "it has attention sinks")
    if not transformer.is_backend_compatible():
        raise _refusal(config, "its attention cannot be replaced")
    if not getattr(config, "max_position_embeddings", None):
        raise _refusal(config, "its config gives no context length")


def context_length_of(config: PreTrainedConfig) -> int:
    """The positions over which RoPE is one function, or 0 if the config does not say.

    LongRoPE takes other factors as soon as any row of a pass is long, which would change all its rows and their cached
    keys. Dynamic RoPE changes only beyond `max_position_embeddings`.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [
        part["original_max_position_embeddings"]
        for part in (rope, *(value for value in rope.values() if isinstance(value, dict)))
        if part.get("rope_type") == "longrope" and part["short_factor"] != part["long_factor"]
    ]
    return min([getattr(config, "max_position_embeddings", None) or 0, *limits])


@torch.no_grad()
def _switch_and_compare(transformer: PreTrainedModel) -> None:
    config = transformer.config
    documents = torch.arange(3, 15).view(2, 6)
    positions = torch.arange(6).repeat(2)
    expected = transformer(documents, use_cache=False).logits.flatten(0, 1)
    use_span_attention(transformer)
    layout = Layout.causal(positions)
    try:
        hidden = transformer.base_model(
            documents.view(1, -1), position_ids=positions[None], use_cache=False, span_layout=layout
        ).last_hidden_state[0]
    except (TypeError, AttributeError, ValueError) as error:
        raise _refusal(config, f"its layers do not take spans ({error})") from error
    if not torch.allclose(transformer.get_output_embeddings()(hidden), expected, atol=1e-3, rtol=1e-3):
        raise _refusal(config, "its logits under span attention differ from its own")
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and getattr(config, "sliding_window", None) and not any(layout._spans):
        raise _refusal(config, "its layers do not pass on their sliding window")


def _refusal(config: PreTrainedConfig, cause: str) -> UserError:
    tested = ", ".join(TESTED_FAMILIES)
    return UserError(f"Cannot serve this {config.model_type} model: {cause}. Tested families: {tested}.")
