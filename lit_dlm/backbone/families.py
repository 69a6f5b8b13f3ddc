"""Which model families span attention can serve, and which can only be read, as a frozen target."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from lit_dlm.backbone.attention import use_span_attention
from lit_dlm.backbone.layout import Layout
from lit_dlm.errors import UserError

TESTED_FAMILIES = ("llama", "ministral3", "mistral", "qwen2", "qwen3")

_is_target = ContextVar("is_target", default=False)
_will_decode = ContextVar("will_decode", default=False)


def as_target() -> AbstractContextManager[None]:
    """A model that is opened in here stays frozen, so it is enough that transformers' own forward can run it."""
    return _setting(_is_target)


def is_target() -> bool:
    return _is_target.get()


def for_decoding() -> AbstractContextManager[None]:
    """In here a target that cannot be decoded is refused too, as early as any other model."""
    return _setting(_will_decode)


def check_config(config: PreTrainedConfig) -> str | None:
    """Refuse what the config alone gives away, before any weights are fetched. Returns a target's obstacle."""
    obstacle = None
    if other_layers := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        obstacle = _tolerated(config, f"it has {' and '.join(sorted(other_layers))} layers")
    elif getattr(config, "attn_logit_softcapping", None) or getattr(config, "final_logit_softcapping", None):
        obstacle = _tolerated(config, "it caps its logits")
    heads = getattr(config, "num_attention_heads", 1)
    if heads % (getattr(config, "num_key_value_heads", None) or 1):
        raise _refusal(config, f"num_key_value_heads does not divide its {heads} attention heads")
    if getattr(config, "quantization_config", None) and not (is_target() and is_mxfp4(config)):
        raise _refusal(config, "this checkpoint is quantised")
    return obstacle


def is_mxfp4(config: PreTrainedConfig) -> bool:
    """gpt-oss is released only so, and transformers unpacks it exactly."""
    quantisation = getattr(config, "quantization_config", None)
    return isinstance(quantisation, dict) and quantisation.get("quant_method") == "mxfp4"


def adopt(transformer: PreTrainedModel) -> str | None:
    """Switch a model to span attention. A family without tests of its own must first reproduce its logits.

    A target that cannot be switched is left as it is, and the obstacle is returned.
    """
    config = transformer.config
    if config.model_type in TESTED_FAMILIES and not check_config(config):
        use_span_attention(transformer)
        return None
    if obstacle := check_layers(transformer):
        if getattr(config, "attn_logit_softcapping", None):
            transformer.set_attn_implementation("eager")  # sdpa has no cap, which not every release refuses
        return obstacle
    own_attention = config._attn_implementation
    with layers_in_fp32(transformer) if is_target() else nullcontext():
        cause = _switch_and_compare(transformer.eval())
    if cause:
        obstacle = _tolerated(config, cause)
        _check_has_layers(transformer)
        transformer.set_attn_implementation(own_attention)
    return obstacle


def check_layers(transformer: PreTrainedModel) -> str | None:
    """As `check_config`, with what its modules give away too. They may be on the meta device."""
    config = transformer.config
    causes = {
        "it has recurrent layers": getattr(transformer, "_is_stateful", False),
        "it has attention sinks": any(name.endswith("sinks") for name, _ in transformer.named_parameters()),
        "its attention cannot be replaced": not transformer.is_backend_compatible(),
    }
    obstacle = check_config(config) or next((_tolerated(config, cause) for cause in causes if causes[cause]), None)
    if not getattr(config, "max_position_embeddings", None):
        raise _refusal(config, "its config gives no context length")
    if obstacle:
        _check_has_layers(transformer)
    return obstacle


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


def undecodable(config: PreTrainedConfig, obstacle: str) -> str:
    return (
        f"lit-dlm can train and validate for this {config.model_type} target, but cannot decode with it: {obstacle}. "
        "`export` the drafter, and serve it in vLLM or SGLang."
    )


def unreadable(config: PreTrainedConfig, cause: str) -> UserError:
    return UserError(f"This {config.model_type} model cannot be a target: {cause}.")


@contextmanager
def layers_in_fp32(transformer: PreTrainedModel) -> Iterator[None]:
    """For a trial pass. Layers that are still views of their files in bf16 are widened only while they run."""
    stored: dict[nn.Parameter, Tensor] = {}

    def widen(layer: nn.Module, _: Any) -> None:
        for weight in layer.parameters():
            stored[weight], weight.data = weight.data, weight.data.float()

    def restore(*_: Any) -> None:
        for weight in list(stored):
            weight.data = stored.pop(weight)

    with ExitStack() as hooks:
        for layer in getattr(transformer.base_model, "layers", ()):
            hooks.enter_context(layer.register_forward_pre_hook(widen))
            hooks.enter_context(layer.register_forward_hook(restore))
        yield


def _check_has_layers(transformer: PreTrainedModel) -> None:
    if not hasattr(transformer.base_model, "layers") or not hasattr(transformer.config, "num_attention_heads"):
        raise unreadable(transformer.config, "it has no list of `layers`, or no attention heads")


@torch.no_grad()
def _switch_and_compare(transformer: PreTrainedModel) -> str | None:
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
        return f"its layers do not take spans ({error})"
    if not torch.allclose(transformer.get_output_embeddings()(hidden), expected, atol=1e-3, rtol=1e-3):
        return "its logits under span attention differ from its own"
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and getattr(config, "sliding_window", None) and not any(layout._spans):
        return "its layers do not pass on their sliding window"
    return None


def _tolerated(config: PreTrainedConfig, obstacle: str) -> str:
    if not is_target():
        raise _refusal(config, obstacle)
    if _will_decode.get():
        raise UserError(undecodable(config, obstacle))
    return obstacle


def _refusal(config: PreTrainedConfig, cause: str) -> UserError:
    if is_target():
        return unreadable(config, cause)
    tested = ", ".join(TESTED_FAMILIES)
    return UserError(f"Cannot serve this {config.model_type} model: {cause}. Tested families: {tested}.")


@contextmanager
def _setting(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)
