"""Prompts in, answers out, with settings that last from one call to the next."""

from collections.abc import Callable, Sequence

from lit_dlm.data.chat.codec import Prompt
from lit_dlm.engine.engine import Engine
from lit_dlm.engine.results import Generation
from lit_dlm.engine.row import Request, make_requests
from lit_dlm.engine.sampler import seed_of
from lit_dlm.engine.streaming import Update


class Session:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def generate(self, prompt: Prompt, *, stream: Callable[[Update], object] | None = None) -> Generation:
        """Answer the whole conversation so far. Only what the model has not seen lately is read.

        `stream` is called with each piece of the answer as it becomes final. Its time is not in the `stats`.
        """
        [result] = self._engine.run(self._requests([prompt]), stream)
        return result

    def generate_all(self, prompts: Sequence[Prompt]) -> list[Generation]:
        return list(self._engine.run(self._requests(prompts)))

    def _requests(self, prompts: Sequence[Prompt]) -> list[Request]:
        engine = self._engine
        return make_requests([engine.codec.encode_prompt(prompt) for prompt in prompts], seed_of(engine.sampler))
