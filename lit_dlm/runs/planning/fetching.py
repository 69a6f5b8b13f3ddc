"""Downloading a config's models, and finding out how `fit` will tokenise for them, without loading any weights."""

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from lit_dlm.backbone.families import as_target, context_length_of
from lit_dlm.config.files import SUFFIXES, config_of_run, locate_config
from lit_dlm.config.parsed import Parsed
from lit_dlm.data.chat.codec import Codec
from lit_dlm.data.chat.template import adopt_given_template
from lit_dlm.errors import UserError, first_line, require
from lit_dlm.methods.frozen import AroundFrozenModel, require_target
from lit_dlm.storage import formats
from lit_dlm.storage.foreign.base import ANY_BACKBONE
from lit_dlm.storage.integrity import read_json
from lit_dlm.storage.settings import import_class
from lit_dlm.storage.sources import Pretrained, Source, open_source

log = logging.getLogger(__name__)

CHAT_SETTINGS = ("chat_template_kwargs", "tools")


@dataclass(frozen=True)
class Outline:
    """As much of a model as its data depends on."""

    tokenizer: PreTrainedTokenizerBase
    config: PreTrainedConfig
    eos_token_id: int | list[int] | None
    context_length: int
    chat_settings: dict[str, Any]

    def codec(self) -> Codec:
        eos = self.eos_token_id
        adopt_given_template(self.tokenizer, self.chat_settings.get("chat_template_kwargs"))
        return Codec(self.tokenizer, stop_token_ids=[eos] if isinstance(eos, int) else eos or [], **self.chat_settings)


def earlier_configs(fit: Parsed) -> list[Path]:
    """Those whose runs `fit` opens, or trains, before its own."""
    return [locate_config(name) for name in fit.model_names() if name.endswith(SUFFIXES)]


def model_names(fit: Parsed) -> list[str]:
    """The first is the one that reads the data."""
    names = fit.model_names()
    require_target(fit.settings.model.init_args.get("target"), names[0])
    return names


def as_fit_opens_it(fit: Parsed) -> AbstractContextManager[None]:
    """For the first of `model_names`. More models can be a target than can be trained."""
    method = import_class(fit.settings.model.class_path, trust_classes=True)
    return as_target() if issubclass(method, AroundFrozenModel) else nullcontext()


def fetch_models(fit: Parsed, followed: tuple[Path, ...] = ()) -> Outline:
    """Returns the one that reads the data."""
    settings = fit.settings.model.init_args
    overrides = settings.get("config_overrides") or {}
    name, *others = model_names(fit)
    for other in others:
        if config_of_run(other, fit.arguments.configs) is None:
            _fetch_other(other)
    if (config := config_of_run(name, fit.arguments.configs)) is None:
        with as_fit_opens_it(fit):
            model = _fetch(_open(name), overrides)
    else:
        if not name.endswith(SUFFIXES):
            log.info(f"{name} is not trained yet: taking its tokenizer from {config}.")
        require(config.resolve() not in followed, f"{config} starts from its own run: give it another backbone.")
        model = _as_saved(fetch_models(Parsed(["fit", "--config", str(config)]), (*followed, config.resolve())))
    given = {key: settings[key] for key in CHAT_SETTINGS if settings.get(key) is not None}
    context_length = overrides.get("max_position_embeddings", model.context_length)
    return replace(model, context_length=context_length, chat_settings=model.chat_settings | given)


def _open(name: str) -> Source:
    try:
        return open_source(name)
    except UserError as error:
        if name.startswith(("runs/", ".", "/")) and not Path(name).is_file():
            raise UserError(f"{error} If it is a run, `fit` that first, or name its config file instead.") from error
        raise


def _fetch_other(name: str) -> None:
    source = _open(name)
    if not (isinstance(source, Pretrained) and source.refers_to):
        _fetch(source, {})
        return
    with _downloading(name):  # Only its weights are needed: its target reads the data.
        if source.refers_to == ANY_BACKBONE and not Path(source.location).is_dir():
            _download_weights(source)
        _optional_file(source.location, formats.METHOD_WEIGHTS_FILE)


def _fetch(source: Source, overrides: Mapping[str, Any]) -> Outline:
    require(not source.refers_to, f"{source} holds no language model of its own: name its target.")
    name, tokenizer = source.name, source.tokenizer()
    stored = source.method["init_args"] if source.method else {}
    chat_settings = {key: stored.get(key) for key in CHAT_SETTINGS}
    if not isinstance(source, Pretrained):
        with torch.device("meta"):
            built = source.transformer(overrides)
        config, generation = built.config, built.generation_config
    else:
        with _downloading(name):
            config = source.config({})
            if _optional_file(source.location, GENERATION_CONFIG_NAME):
                generation = GenerationConfig.from_pretrained(source.location)
            else:
                # As transformers does: from the file, without the defaults of the config's class.
                generation = GenerationConfig.from_model_config(PreTrainedConfig.get_config_dict(source.location)[0])
            if not Path(source.location).is_dir():
                _download_weights(source)
    context_length = context_length_of(config)
    require(context_length, f"{name} is a {config.model_type} model, whose config has no max_position_embeddings.")
    return Outline(tokenizer, config, generation.eos_token_id, context_length, chat_settings)


def _download_weights(source: Pretrained) -> None:
    """Only the files that transformers reads. A repository often has the same weights in other formats too."""
    names = set()
    if not _optional_file(source.location, SAFE_WEIGHTS_NAME):
        index = _optional_file(source.location, SAFE_WEIGHTS_INDEX_NAME)
        require(index, f"{source.name} has no weights in safetensors, or the Hub did not serve them.")
        names = set(read_json(Path(str(index)), ["weight_map"])["weight_map"].values())
    for name in sorted(names):
        cached_file(source.location, name)
    if source.method:
        _optional_file(source.location, formats.METHOD_WEIGHTS_FILE)


def _optional_file(location: str, name: str) -> str | None:
    return cached_file(location, name, _raise_exceptions_for_missing_entries=False)


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot fetch the model {name}: {first_line(error)}") from error


def _as_saved(model: Outline) -> Outline:
    """A tokenizer's rules can change when it is saved and read again, and a later run sees only that."""
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        model.tokenizer.save_pretrained(folder)
        return replace(model, tokenizer=open_source(folder).tokenizer())
