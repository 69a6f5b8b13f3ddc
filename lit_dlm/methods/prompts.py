"""The forms in which Python callers give their prompts."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

from lit_dlm.errors import require


def as_prompts(prompts: Any) -> list[Any]:
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Mapping):
        require(
            "role" in prompts,
            "A prompt is a string, or a list of messages or of token ids, and not a mapping. "
            'Of a tokenizer\'s output, give ["input_ids"].',
        )
        return [[prompts]]
    is_ordered = (
        isinstance(prompts, Iterable) and not isinstance(prompts, bytes | Set) and not hasattr(prompts, "columns")
    )
    require(is_ordered, f"Give a prompt or a list of prompts, not a {type(prompts).__name__}.")
    prompts = [prompt.tolist() if hasattr(prompt, "tolist") else prompt for prompt in prompts]
    return [prompts] if prompts and isinstance(prompts[0], int | Mapping) else prompts
