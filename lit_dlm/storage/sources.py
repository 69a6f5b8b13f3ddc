"""From a model's name to its weights, tokenizer and settings, without importing its method."""

import copy
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from lit_dlm.backbone.families import TESTED_FAMILIES
from lit_dlm.backbone.lora import merge_adapters
from lit_dlm.data.word_problems import build_tokenizer
from lit_dlm.errors import UserError, first_line, require
from lit_dlm.storage import adapters, foreign, formats, transformer_files
from lit_dlm.storage.checkpoints import assemble, open_checkpoint
from lit_dlm.storage.fingerprint import fingerprint_weights
from lit_dlm.storage.integrity import checksum, read_json

BUILTIN = "builtin:"
IN_MEMORY = "memory:"
SMALL_FILES = ("generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")

log = logging.getLogger(__name__)


@runtime_checkable
class HasSource(Protocol):
    def as_source(self) -> "Source": ...


if TYPE_CHECKING:
    ModelName: TypeAlias = str | Path | PreTrainedModel | HasSource
else:
    ModelName = str  # all that a config may give


def open_source(name: ModelName) -> "Source":
    """A run folder, a model or adapter folder, a checkpoint, a Hub name, `builtin:<family>`, or a model."""
    if isinstance(name, HasSource):
        return name.as_source()
    if isinstance(name, PreTrainedModel):
        return Loaded(name.name_or_path or IN_MEMORY + type(name).__name__, name, name.state_dict())
    require(
        isinstance(name, str | os.PathLike),
        f"A model is a name, a transformers model or a lit-dlm model, not a {type(name).__name__}. "
        "Merge a PEFT model's adapters first.",
    )
    name = str(name)
    require(not name.startswith(IN_MEMORY), f"{name} was only ever in memory: give that model again, or its folder.")
    path = Path(name).expanduser()
    if name.startswith(BUILTIN):
        return Builtin(name)
    if path.is_file():
        return Checkpoint(name, path)
    if (path / "config.json").is_file() or (path / formats.DESCRIPTION_FILE).is_file():
        return _open_files(name, str(path))
    model, checkpoint = path / formats.MODEL_FOLDER, path / formats.LAST_CHECKPOINT
    if model.is_dir() and not _is_ahead(checkpoint, formats.saved_step(model)):
        return Pretrained(name, str(model))
    if checkpoint.is_file():
        log.warning(f"{name} has not finished: using its last checkpoint.")
        return Checkpoint(name, checkpoint)
    require(
        not (path / adapters.CONFIG_FILE).is_file(),
        f"{name} is a PEFT adapter without a {formats.DESCRIPTION_FILE}: merge it with PEFT first.",
    )
    require(not path.exists(), f"{name} holds no model: it has no config.json, model/ or checkpoints/last.ckpt.")
    local = path.is_absolute() or name.startswith((".", "runs/")) or name.count("/") > 1 or path.suffix == ".ckpt"
    require(name and not local, f"Unknown model {name!r}: there is no such file or folder.")
    return _open_files(name, name)


def _open_files(name: str, location: str) -> "Pretrained":
    source = Pretrained(name, location)
    return source if source.adapts is None else Adapter(name, location)


class Source:
    def __init__(self, name: str) -> None:
        self.name = name
        #: The `class_path` and `init_args` that the model was saved with, or that its foreign layout implies.
        self.method: dict[str, Any] | None = None
        #: The fingerprint of a backbone that the model needs and does not hold.
        self.refers_to: str | None = None
        #: How many steps of its run it has had, or 0.
        self.step = 0

    def __str__(self) -> str:
        return self.name

    def as_source(self) -> "Source":
        return self

    def tokenizer(self) -> PreTrainedTokenizerBase:
        raise NotImplementedError

    def transformer(self, config_overrides: Mapping[str, Any]) -> PreTrainedModel:
        """In fp32, whatever it was stored in: a step of 1e-5 would vanish in bf16. But see `mapped_layers`."""
        raise NotImplementedError

    def config(self, config_overrides: Mapping[str, Any]) -> PreTrainedConfig:
        """That of `transformer`, without fetching or making its weights."""
        with torch.device("meta"):
            return self.transformer(config_overrides).config

    def method_weights(self) -> dict[str, Tensor]:
        """The weights outside the backbone."""
        return {}


class Builtin(Source):
    """Random weights of a tiny model, with the built-in task's tokenizer."""

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return build_tokenizer()

    def transformer(self, config_overrides: Mapping[str, Any]) -> PreTrainedModel:
        return transformer_files.build_tiny(self.name.removeprefix(BUILTIN), self.tokenizer(), config_overrides)


class Loaded(Source):
    """A model in memory. It is copied, so the caller's own stays as it is."""

    def __init__(
        self,
        name: str,
        model: PreTrainedModel,
        weights: Mapping[str, Tensor],
        tokenizer: PreTrainedTokenizerBase | None = None,
        method_weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__(name)
        self._model, self._weights, self._tokenizer = model, weights, tokenizer
        self._method_weights = method_weights or {}

    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self._tokenizer is not None:
            return copy.deepcopy(self._tokenizer)
        require(self._model.name_or_path, f"This {type(self._model).__name__} has no files: pass its tokenizer= too.")
        return open_source(self.name).tokenizer()

    def transformer(self, config_overrides: Mapping[str, Any]) -> PreTrainedModel:
        # By way of its plain values, which leave behind the attention that it was loaded with.
        config = type(self._model.config).from_dict(self._model.config.to_dict())
        weights = {name: weight.detach().to("cpu", torch.float32, copy=True) for name, weight in self._weights.items()}
        transformer = transformer_files.load(self.name, config, config_overrides, weights=weights)
        if self._model.can_generate():
            transformer.generation_config = copy.deepcopy(self._model.generation_config)
        return transformer

    def method_weights(self) -> dict[str, Tensor]:
        return {name: weight.detach().to("cpu", copy=True) for name, weight in self._method_weights.items()}


class Pretrained(Source):
    """A folder or Hub repository in transformers' layout."""

    def __init__(self, name: str, location: str) -> None:
        super().__init__(name)
        self.location = location
        try:
            description = self._optional_file(formats.DESCRIPTION_FILE)
            # A drafter has a description and no config.
            config = self._optional_file("config.json") if description else cached_file(location, "config.json")
        except (OSError, ValueError) as error:
            raise UserError(
                f"Unknown model {name!r}: there is no such folder, and the Hugging Face Hub did not serve it "
                f"({first_line(error)})"
            ) from error
        with self._reading():
            stated = self._stated = read_json(Path(config)) if config else {}
        self._checksums: dict[str, int] = {}
        #: Of an adapter: what it needs of its base model.
        self.adapts: Any = None
        self._foreign = foreign.recognise(name, location, stated)
        if description is not None:
            with self._reading():
                stored = _read_description(Path(description), name)
            self._checksums, self.adapts = stored.get("checksums", {}), stored.get("adapts")
            self.method, self.refers_to, self.step = stored["method"], stored.get("refers_to"), stored.get("step", 0)
        elif self._foreign is not None:
            with self._reading():
                self.method, self.refers_to = self._foreign.method(), self._foreign.refers_to

    @property
    def is_stock(self) -> bool:
        """Whether `AutoModelForCausalLM` makes of `location` what `transformer` gives."""
        if self._foreign or self.refers_to or self.adapts:
            return False
        return self.config({}).model_type == self._stated["model_type"]  # and not the text half of it

    def tokenizer(self) -> PreTrainedTokenizerBase:
        with self._reading():
            config = self._stored_config() if self._foreign or self.adapts else None
            self._check_small_files()
            # Beside a tekken.json, mistral-common's tokenizer would be taken, which has no chat template.
            options = {"trust_remote_code": False, "mistral_format": False}
            tokenizer = AutoTokenizer.from_pretrained(self.location, config=config, **options)
        # Without its files, transformers makes an empty tokenizer of the model's family.
        require(len(tokenizer) > len(tokenizer.added_tokens_decoder), f"{self.name} has no tokenizer files.")
        return tokenizer

    def transformer(self, config_overrides: Mapping[str, Any]) -> PreTrainedModel:
        with self._reading():
            self._check_small_files()
            if self._foreign is None:
                model = transformer_files.load(
                    self.name, self._stored_config(), config_overrides, location=self.location
                )
            else:
                model = self._foreign.transformer(config_overrides)
            # Afterwards, because loading can tell which weight is at fault.
            self._check_weights(self._checksums.keys() - {formats.METHOD_WEIGHTS_FILE})
        return model

    def config(self, config_overrides: Mapping[str, Any]) -> PreTrainedConfig:
        with self._reading():
            config = self._stored_config()
        return transformer_files.checked_text_config(self.name, config, config_overrides)

    def method_weights(self) -> dict[str, Tensor]:
        with self._reading():
            self._check_weights(
                name for name in self._checksums if self.refers_to or name == formats.METHOD_WEIGHTS_FILE
            )
            if file := self.method and self._optional_file(formats.METHOD_WEIGHTS_FILE):
                return load_file(file)
            return self._foreign.method_weights() if self._foreign else {}

    def _stored_config(self) -> PreTrainedConfig:
        if self._foreign is not None:
            return self._foreign.config()
        kind = self._stated.get("model_type")
        require(
            isinstance(kind, str) and kind in CONFIG_MAPPING,
            f"{self.name} has the architecture {kind!r}, which is not supported: transformers does not have it, and "
            f"lit-dlm runs no code that comes with a model. Tested families: {', '.join(TESTED_FAMILIES)}.",
        )
        return AutoConfig.from_pretrained(self.location, trust_remote_code=False)

    def _check_small_files(self) -> None:
        """transformers would take a default in place of one that it cannot parse, and any bytes as a template."""
        for name in SMALL_FILES:
            if file := self._optional_file(name):
                read_json(Path(file))
        if file := self._optional_file("chat_template.jinja"):
            text = Path(file).read_bytes()
            require(text.strip() and b"\0" not in text, f"{file} is damaged: it is not a template's text.")

    def _check_weights(self, names: Iterable[str]) -> None:
        for name in names:
            file = self._optional_file(name)
            require(
                file is None or checksum(Path(file)) == self._checksums[name],
                f"{file} is damaged: its checksum is not the one that it was saved with. If you have changed it "
                f"yourself, remove `checksums` from {formats.DESCRIPTION_FILE}.",
            )

    def _optional_file(self, name: str) -> str | None:
        return cached_file(
            self.location,
            name,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except (OSError, ValueError, SafetensorError, StrictDataclassError) as error:
            needs_code = "trust_remote_code" in str(error)
            reason = "it needs code of its own, which lit-dlm does not run." if needs_code else first_line(error)
            raise UserError(f"Cannot read the model {self.name}: {reason}") from error


class Adapter(Pretrained):
    """What `export --layout peft` writes. It opens as its base model with the adapters merged."""

    def __init__(self, name: str, location: str) -> None:
        super().__init__(name, location)
        with self._reading():
            needed = ["base_model_name_or_path", "r", "lora_alpha", "target_modules"]
            self._settings = read_json(Path(cached_file(location, adapters.CONFIG_FILE)), needed)
        self._advice = f"If it has moved, change base_model_name_or_path in {adapters.CONFIG_FILE}."

    @cached_property
    def _base(self) -> Source:
        try:
            base = open_source(adapters.find_base(self._settings["base_model_name_or_path"], self.location))
        except UserError as error:
            raise UserError(f"{self.name} needs its base model. {self._advice} {error}") from error
        require(not isinstance(base, Adapter), f"The base model of {self.name} is an adapter too. {self._advice}")
        return base

    def transformer(self, config_overrides: Mapping[str, Any]) -> PreTrainedModel:
        base = self._base.transformer(self.adapts["config_overrides"]).float()
        require(
            fingerprint_weights(base.state_dict() | self._inherited()) == self.adapts["fingerprint"],
            f"{self.name} was trained on another base model than {self._base}. {self._advice}",
        )
        if self.adapts["rounded"]:
            adapters.round_to_bf16(base)
        with self._reading():
            self._check_small_files()
            self._check_weights(self._checksums.keys() - {formats.METHOD_WEIGHTS_FILE})
            stored = load_file(cached_file(self.location, adapters.WEIGHTS_FILE))
            weights = adapters.adapted_weights(base, self._settings, stored, self.adapts["vocab_size"])
            transformer = transformer_files.load(self.name, self._stored_config(), config_overrides, weights=weights)
            transformer.generation_config = GenerationConfig.from_pretrained(self.location)
        return transformer

    def method_weights(self) -> dict[str, Tensor]:
        return self._inherited() | super().method_weights()

    def _inherited(self) -> dict[str, Tensor]:
        names = self.adapts["method_weights"]
        return {name: x for name, x in self._base.method_weights().items() if name in names} if names else {}

    def _stored_config(self) -> PreTrainedConfig:
        return self._base.config({**self.adapts["config_overrides"], "vocab_size": self.adapts["vocab_size"]})


class Checkpoint(Pretrained):
    """A Lightning checkpoint, which carries the small files of a `model/` folder inside it."""

    is_stock = False

    def __init__(self, name: str, path: Path, *, merged: bool = True) -> None:
        """Unless `merged`, the transformer is as it was without its adapters."""
        checkpoint = open_checkpoint(path)
        self._state, self._entry = assemble(checkpoint["state_dict"]), checkpoint[formats.CHECKPOINT_KEY]
        self.checkpoint = {**checkpoint, "state_dict": self._state}
        self._lora_scale = self._entry["lora_scale"] if merged else 0.0
        self._folder = tempfile.TemporaryDirectory()
        folder = Path(self._folder.name).resolve()
        for file, content in self._entry["files"].items():
            target = (folder / file).resolve()
            require(target.is_relative_to(folder), f"{path} is damaged: it holds a file named {file}.")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content.encode("latin-1"))
        super().__init__(name, str(folder))
        self.step = checkpoint["global_step"]

    def transformer(self, config_overrides: Mapping[str, Any]) -> PreTrainedModel:
        prefix = formats.BACKBONE_PREFIX
        state = {name.removeprefix(prefix): value for name, value in self._state.items() if name.startswith(prefix)}
        with self._reading():
            config = self._stored_config()
            weights = merge_adapters(state, self._lora_scale)
            transformer = transformer_files.load(self.name, config, config_overrides, weights=weights)
            transformer.generation_config = GenerationConfig.from_pretrained(self.location)
        return transformer

    def method_weights(self) -> dict[str, Tensor]:
        return {name: value for name, value in self._state.items() if not name.startswith(formats.BACKBONE_PREFIX)}


def _is_ahead(checkpoint: Path, step: int) -> bool:
    try:
        return checkpoint.is_file() and open_checkpoint(checkpoint, verified=False)["global_step"] > step
    except UserError as error:
        log.warning(str(error))  # A damaged checkpoint is no reason to withhold a whole model.
        return False


def _read_description(file: Path, name: str) -> dict[str, Any]:
    description = read_json(file, ["format_version"])
    version = description.get("format_version")
    require(
        version == formats.FORMAT_VERSION,
        f"{name} has format version {version}, and this lit-dlm reads version {formats.FORMAT_VERSION}: upgrade it.",
    )
    method = description.get("method")
    is_whole = isinstance(method, dict) and "class_path" in method and isinstance(method.get("init_args"), dict)
    require(is_whole, f"{file} is damaged: its `method` needs `class_path` and `init_args`.")
    return description
