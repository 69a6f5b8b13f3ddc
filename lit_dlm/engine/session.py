"""Prompts in, answers out, with settings that last from one call to the next."""

from collections.abc import Callable, Sequence
from typing import Any

from lit_dlm.data.chat.codec import Prompt
from lit_dlm.engine.engine import Engine
from lit_dlm.engine.results import Reply
from lit_dlm.engine.streaming import Update


class Session:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def generate(self, prompt: Prompt, *, stream: Callable[[Update], object] | None = None, **settings: Any) -> Reply:
        """Answer the whole conversation so far. Only what the model has not seen lately is read.

        `stream` is called with each piece of the answer as it becomes final. Its time is not in the `stats`.
        `settings` are as those of a model's `generate`, and hold for this call alone.
        """
        [result] = self._engine.answer([prompt], settings, stream)
        return result

    def generate_all(self, prompts: Sequence[Prompt], **settings: Any) -> list[Reply]:
        return self._engine.answer(prompts, settings)
