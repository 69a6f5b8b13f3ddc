"""From the harness's generation settings to a sampler."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from lit_dlm.engine.sampler import Sampler
from lit_dlm.errors import require

#: The harness's names for the answer's length. The first that is given holds.
LENGTHS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
#: What we do not have, at the values where it does nothing.
NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0}


def sampler_for(own: Sampler, generation_kwargs: Mapping[str, Any], task: str) -> Sampler:
    """The request's settings over the model's own. The stop strings of both hold."""
    settings = {key: value for key, value in generation_kwargs.items() if value not in (None, NEUTRAL.get(key))}
    until = settings.pop("until", [])
    stops = [*own.stop_strings, *([until] if isinstance(until, str) else until)]
    if lengths := [settings.pop(name) for name in LENGTHS if name in settings]:
        settings["max_new_tokens"] = int(lengths[0])
    if (do_sample := settings.pop("do_sample", None)) is not None:
        settings["temperature"] = settings.get("temperature", own.temperature or 1.0) if do_sample else 0.0
    unknown = sorted(settings.keys() - {field.name for field in fields(own)})
    require(not unknown, f"{task} asks for {', '.join(unknown)}, which {type(own).__name__} does not have.")
    return replace(own, **{"stop_strings": tuple(dict.fromkeys(filter(None, stops))), **settings})
