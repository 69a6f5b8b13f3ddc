"""What the model writes, at every validation."""

from dataclasses import replace
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lit_dlm.callbacks.problems import IN_TRAINING
from lit_dlm.escaping import for_markdown

PROMPTS = 2
MAX_NEW_TOKENS = 64


class SampleText(Callback):
    """Answers a few validation prompts, for TensorBoard's text page."""

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        boards = [logger.experiment for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
        if trainer.sanity_checking or not boards or module.decoding_obstacle():
            return
        prompts = [question.token_ids for question in module.data.prompts("val")[:PROMPTS]]
        length = min(module.sampler.max_new_tokens, MAX_NEW_TOKENS)
        sampler = replace(module.sampler, max_new_tokens=length, seed=0, **IN_TRAINING)
        with module.decodable():
            if not trainer.is_global_zero:
                return
            answers = module.generate(prompts, sampler=sampler)
        for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            shown = [for_markdown(text) for text in (module.codec.decode(prompt), answer.text)]
            page = f"Prompt\n\n{shown[0]}\n\nAnswer, at {answer.stats.tpf:.2f} tokens per forward\n\n{shown[1]}"
            for board in boards:
                board.add_text(f"samples/{index}", page, trainer.global_step)
