"""Making a folder that transformers 5 wrote mean the same to transformers 4, which many servers still use."""

import json
from pathlib import Path
from typing import Any

from lit_dlm.storage.integrity import read_json


def add_older_keys(folder: Path) -> None:
    for name, change in (("config.json", _older_config), ("tokenizer_config.json", _older_tokenizer)):
        if (file := folder / name).is_file():
            file.write_text(json.dumps(change(read_json(file)), indent=2) + "\n")


def _older_config(config: dict[str, Any]) -> dict[str, Any]:
    """Without `rope_theta` it would take 10,000, and say nothing."""
    rope, older = dict(config.get("rope_parameters") or {}), {}
    if "full_attention" in rope:  # Gemma 3 has a base for each kind of layer.
        older["rope_local_base_freq"] = (rope.get("sliding_attention") or {}).get("rope_theta")
        rope = dict(rope["full_attention"] or {})
    older |= {key: rope.pop(key, None) for key in ("rope_theta", "partial_rotary_factor")}
    older["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    older["torch_dtype"] = config.get("dtype")
    return config | {key: value for key, value in older.items() if value is not None}


def _older_tokenizer(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):  # There, that key holds a mapping.
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return config
