"""Building a method again from the settings and weights that it was stored with."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lit_dlm.errors import require
from lit_dlm.methods.exporting import PLAIN_MODEL
from lit_dlm.storage.settings import from_json
from lit_dlm.storage.sources import Checkpoint, ModelName, open_source

log = logging.getLogger(__name__)


def stored_config(name: ModelName) -> dict[str, Any]:
    """The `model` section of a config that opens this model."""
    source = open_source(name)
    method = source.method or {"class_path": PLAIN_MODEL, "init_args": {}}
    # The overrides are in the saved config, and the adapters in the saved weights.
    spent = {key: None for key in ("config_overrides", "lora") if key in method["init_args"] and not source.refers_to}
    return {**method, "init_args": {**method["init_args"], **spent, "backbone": source.name}}


def build(method: Any, stored: Mapping[str, Any], settings: Mapping[str, Any], *, trust_classes: bool) -> Any:
    """`stored` is JSON, and `settings` are the caller's own in its place."""
    for key in settings:
        require(
            key in ("tokenizer", *method.setting_names()),
            f"{method.__name__} has no setting {key!r}. Decoding settings go to `generate`.",
        )
    kept = {key: value for key, value in stored.items() if key not in settings}
    return method(**from_json(kept, trust_classes=trust_classes), **settings)


def from_pretrained(method: Any, name: str | Path, settings: Mapping[str, Any], *, trust_classes: bool) -> Any:
    config = stored_config(name)
    if _is_of(method, config):
        return build(method, config["init_args"], settings, trust_classes=trust_classes)
    log.warning(f"{name} is no {method.__name__} yet, so this one starts from it and has to be trained.")
    return method(name, **settings)


def from_checkpoint(
    method: Any, path: str | Path, settings: Mapping[str, Any], *, strict: bool | None, trust_classes: bool
) -> Any:
    file = Path(path).expanduser()
    require(file.is_file(), f"There is no checkpoint file {path}. For a folder, use from_pretrained.")
    source = Checkpoint(str(path), file, merged=False)
    config = source.method or {}
    settings = dict(settings)
    backbone, is_ours = settings.pop("backbone", None), _is_of(method, config)
    require(is_ours or backbone, f"{path} holds a {config['class_path']}: load it by that class, or lit_dlm.load.")
    # Another method's checkpoint brings only weights, and one's own needs no other backbone.
    stored = {**config["init_args"], "backbone": source} if is_ours else {"backbone": backbone}
    spent = None if source.refers_to else stored.pop("config_overrides", None)
    model = build(method, stored, settings, trust_classes=trust_classes)
    model.config_overrides = model.config_overrides or spent
    model.on_load_checkpoint(source.checkpoint)
    state = {
        name: value for name, value in source.checkpoint["state_dict"].items() if not name.startswith(model.unsaved)
    }
    missing, unexpected = model.load_state_dict(state, strict=False)
    unmatched = [name for name in (*missing, *unexpected) if not name.startswith(model.unsaved)]
    require(
        strict is False or not unmatched,
        f"{path} and these settings differ in {len(unmatched)} weights, such as {', '.join(unmatched[:3])}.",
    )
    model.has_trained = model.lora is not None or not is_ours  # then it was built from other weights
    return model


def _is_of(method: type, config: Mapping[str, Any]) -> bool:
    """Whether it was stored by this class or a base. The module may have been `__main__` then."""
    return config["class_path"].rpartition(".")[2] in {base.__name__ for base in method.__mro__}
