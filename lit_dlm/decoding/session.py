"""Prompts in, answers out, on a cache that lasts from one call to the next."""

from collections.abc import Callable, Sequence

import torch

from lit_dlm.data.codec import Prompt
from lit_dlm.decoding.loop import Loop
from lit_dlm.decoding.results import Generation
from lit_dlm.decoding.row import Request, make_requests
from lit_dlm.decoding.streaming import Stream, Update


class Session:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def generate(self, prompt: Prompt, *, stream: Callable[[Update], object] | None = None) -> Generation:
        """Answer the whole conversation so far. Only what differs from the last call is read again.

        `stream` is called with each piece of the answer as it becomes final. Its time is not in the `stats`.
        """
        [request] = self._requests([prompt])
        watcher = None if stream is None else Stream(self._loop.codec, self._loop.stepper.sampler.stop_strings, stream)
        [result] = self._loop.run([request._replace(watcher=watcher)])
        return result

    def generate_all(self, prompts: Sequence[Prompt]) -> list[Generation]:
        return list(self._loop.run(self._requests(prompts)))

    def _requests(self, prompts: Sequence[Prompt]) -> list[Request]:
        seed = self._loop.stepper.sampler.seed
        if seed is None:
            seed = int(torch.randint(2**62, ()))
        return make_requests([self._loop.codec.encode_prompt(prompt) for prompt in prompts], seed)
