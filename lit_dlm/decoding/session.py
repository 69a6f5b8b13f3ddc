"""Prompts in, answers out, on a cache that lasts from one call to the next."""

from collections.abc import Sequence

import torch

from lit_dlm.data.codec import Prompt
from lit_dlm.decoding.loop import Loop
from lit_dlm.decoding.results import Generation
from lit_dlm.decoding.row import make_requests


class Session:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def generate(self, prompt: Prompt) -> Generation:
        """Answer the whole conversation so far. Only what differs from the last call is read again."""
        return self.generate_all([prompt])[0]

    def generate_all(self, prompts: Sequence[Prompt]) -> list[Generation]:
        seed = self._loop.stepper.sampler.seed
        if seed is None:
            seed = int(torch.randint(2**62, ()))
        encoded = [self._loop.codec.encode_prompt(prompt) for prompt in prompts]
        return list(self._loop.run(make_requests(encoded, seed)))
