"""Making transformers' models: strictly from stored weights, or tiny and at random."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from lit_dlm.backbone.families import TESTED_FAMILIES, check_config, check_layers, is_mxfp4, is_target
from lit_dlm.errors import UserError, require
from lit_dlm.storage.integrity import read_json

HEAD = "lm_head.weight"
TINY = {
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "sliding_window": None,
    "bos_token_id": None,
    "pad_token_id": None,
}

_layers_stay_mapped = ContextVar("layers_stay_mapped", default=False)


@contextmanager
def mapped_layers() -> Iterator[None]:
    """Models that load in here keep layers that are stored in bf16 as views of their files, as fp32 ones always are.

    The ranks of a machine then share one copy. Such a model cannot run until a Trainer has set its precision.
    """
    token = _layers_stay_mapped.set(True)
    try:
        yield
    finally:
        _layers_stay_mapped.reset(token)


def build_tiny(family: str, tokenizer: PreTrainedTokenizerBase, overrides: Mapping[str, Any]) -> PreTrainedModel:
    require(
        family in TESTED_FAMILIES,
        f"Unknown model builtin:{family}: choose from {', '.join(TESTED_FAMILIES)}.",
    )
    settings = {**TINY, "vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    apply_overrides(transformers.AutoConfig.for_model(family, **settings), overrides)
    # Anew, because some settings are derived from others.
    config = transformers.AutoConfig.for_model(family, **{**settings, **overrides})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def load(
    name: str,
    config: PreTrainedConfig,
    overrides: Mapping[str, Any],
    *,
    location: str | None = None,
    weights: dict[str, Tensor] | None = None,
    key_mapping: dict[str, str] | None = None,
) -> PreTrainedModel:
    """From the safetensors at `location`, or from `weights`. Any that is missing or left over is an error.

    `key_mapping` renames them for good, by regular expressions.
    """
    text_config = checked_text_config(name, config, overrides)
    # Ministral 3 and Gemma 3 are released as the text half of a vision model.
    has_vision = text_config is not config
    cls = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)] if has_vision else _causal_class(config)
    mapped = _layers_stay_mapped.get() and text_config.model_type in TESTED_FAMILIES and _is_all_bf16(location)
    is_other_target = is_target() and text_config.model_type not in TESTED_FAMILIES
    may_map = is_other_target and _layers_stay_mapped.get()
    unrounded = _unrounded(cls, config, location) if may_map and location else None
    mapped = mapped or unrounded is not None
    model, report = cls.from_pretrained(
        location,
        config=config,
        dtype=torch.bfloat16 if mapped else torch.float32,
        use_kernels=False,  # or on CUDA it would fetch code from the Hub, and run that in place of its layers
        key_mapping=key_mapping,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that they are in the report
        **({"use_safetensors": True} if weights is None else {"state_dict": weights}),
        **({"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_mxfp4(config) else {}),
    )
    for kind in ("missing", "unexpected", "mismatched"):
        keys = sorted(key if isinstance(key, str) else key[0] for key in report[f"{kind}_keys"])
        require(not keys, f"{name} has {len(keys)} {kind} weights, such as {', '.join(keys[:3])}.")
    if key_mapping:
        model._weight_conversions = None  # or `save_pretrained` would bring the old names back
    for key, tensor in (unrounded or {}).items():
        owner, _, attribute = key.rpartition(".")
        getattr(model.get_submodule(owner), attribute).data = tensor
    model = _text_half(model) if has_vision else model
    if is_other_target:
        in_layers = set(nn.ModuleList(getattr(model.base_model, "layers", ()) if mapped else ()).parameters())
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_floating_point() and tensor not in in_layers:
                tensor.data = tensor.data.float()
    # A method may read or change these as it is built.
    for part in (model.get_input_embeddings(), model.get_output_embeddings()):
        part.float()
    model.config.dtype = torch.float32
    return model


def checked_text_config(name: str, config: PreTrainedConfig, overrides: Mapping[str, Any]) -> PreTrainedConfig:
    """The language model's part, with the overrides. A model that cannot run is refused, with no weight read."""
    text_config = config.get_text_config()
    apply_overrides(text_config, overrides)
    is_whole = text_config is config or type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    require(
        is_whole and type(text_config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder,
        f"{name} is a {config.model_type} model, which is not a causal language model.",
    )
    check_config(config)
    check_config(text_config)
    if text_config.model_type not in TESTED_FAMILIES:
        with torch.device("meta"):
            check_layers(_causal_class(text_config)(copy.deepcopy(text_config)))
    return text_config


def stored_dtypes(location: str) -> dict[str, str]:
    """Each weight's name and dtype, from the headers of the safetensors files."""
    dtypes: dict[str, str] = {}
    for path in _weight_files(location):
        with safe_open(path, "pt") as file:
            dtypes |= {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    return dtypes


def stored_weights(location: str) -> dict[str, Tensor]:
    """As views of the safetensors files."""
    return {name: weight for path in _weight_files(location) for name, weight in load_file(path).items()}


def _weight_files(location: str) -> Iterator[str]:
    index = cached_file(location, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False)
    for name in set(read_json(Path(index), ["weight_map"])["weight_map"].values()) if index else {SAFE_WEIGHTS_NAME}:
        path = cached_file(location, name, _raise_exceptions_for_missing_entries=False)
        if path is None:
            raise FileNotFoundError(f"it has no {name}")
        yield path


def _is_all_bf16(location: str | None) -> bool:
    """By the files themselves: a config's `dtype` may be narrower than they are."""
    return location is not None and set(stored_dtypes(location).values()) == {"BF16"}


def _unrounded(cls: Any, config: PreTrainedConfig, location: str) -> dict[str, Tensor] | None:
    """What loading in bf16 would round: weights that are stored wider, and buffers that are computed.

    None if it is not stored in bf16, or if these cannot be had apart, as when transformers renames them.
    """
    dtypes = stored_dtypes(location)
    if "BF16" not in dtypes.values():
        return None

    def without_values(_: nn.Module, __: str, weight: nn.Parameter) -> Any:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(without_values), torch.random.fork_rng([]):
        outline = cls._from_config(copy.deepcopy(config), dtype=torch.float32)
    stored, wider = outline.state_dict(), {name for name, dtype in dtypes.items() if dtype in ("F16", "F32", "F64")}
    computed = {name: buffer for name, buffer in outline.named_buffers() if name not in stored}
    if not wider <= stored.keys() or any(buffer.is_meta for buffer in computed.values()):
        return None
    return computed | {name: weight.float() for name, weight in stored_weights(location).items() if name in wider}


def _causal_class(config: PreTrainedConfig) -> Any:
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _text_half(model: PreTrainedModel) -> PreTrainedModel:
    text_model = getattr(model.base_model, "language_model", None)
    require(
        text_model is not None and hasattr(text_model, "embed_tokens") and hasattr(model, "lm_head"),
        f"The language model cannot be taken out of a {model.config.model_type} model.",
    )
    assert text_model is not None
    text_model.config.tie_word_embeddings = model.lm_head.weight is text_model.embed_tokens.weight
    with torch.device("meta"):
        causal = _causal_class(text_model.config)(text_model.config)
    causal.model, causal.lm_head, causal.generation_config = (
        text_model,
        model.lm_head,
        model.generation_config,
    )
    return causal


def apply_overrides(config: PreTrainedConfig, overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        require(hasattr(config, key), f"config_overrides: a {config.model_type} config has no setting {key!r}.")
        try:
            setattr(config, key, value)
        except StrictDataclassError as error:
            raise UserError(f"config_overrides: {key} cannot be {value!r}.") from error
