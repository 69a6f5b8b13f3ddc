"""The harness's model class over any of our methods."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from lit_dlm.data.chat.messages import standard_messages
from lit_dlm.data.chat.template import ChatTemplate
from lit_dlm.data.token_cache.long_text import encode_any_text
from lit_dlm.engine.sampler import Sampler
from lit_dlm.errors import UserError, require
from lit_dlm.evaluation.harness.decoding import Answer, answer, speed_figures
from lit_dlm.evaluation.harness.protocol import Model
from lit_dlm.evaluation.harness.sampling import sampler_for
from lit_dlm.evaluation.harness.scoring import Pair, are_greedy, log_likelihoods, scoring_options

log = logging.getLogger(__name__)

Overlong = Literal["refuse", "cut_start", "cut_middle"]


@dataclass
class Example:
    """What the harness's own results do not keep of an example."""

    answers: list[Answer] = field(default_factory=list)
    sampler: Sampler | None = None
    tokens_cut: int = 0  # from its prompt


class HarnessLM(TemplateLM):
    """For `lm_eval.simple_evaluate(model=HarnessLM(model), ...)`. Afterwards `figures` gives TPF and speed.

    Args:
        model: Any of our methods. Its sampler supplies what a request does not say.
        batch_size: How many rows are decoded at once.
        draws: Monte-Carlo draws for each block of a diffusion model's bound. By default the method's own.
        overlong: What to do with a prompt that does not fit: `refuse`, or `cut_start` or `cut_middle` and count it.
    """

    def __init__(
        self, model: Model, *, batch_size: int = 16, draws: int | None = None, overlong: Overlong = "refuse"
    ) -> None:
        super().__init__()
        require(batch_size >= 1, f"batch_size must be at least 1, not {batch_size}.")
        require(overlong in get_args(Overlong), f"overlong must be one of {', '.join(get_args(Overlong))}.")
        self.model, self.batch_size, self.overlong = model, batch_size, overlong
        self.options = scoring_options(model, draws)
        codec = model.codec
        self.tokenizer = codec.tokenizer
        self._template = (
            ChatTemplate(self.tokenizer, codec.chat_template_kwargs) if self.tokenizer.chat_template else None
        )
        #: By task and doc_id, of each task's latest evaluation.
        self.examples: dict[str, dict[int, Example]] = {}

    def figures(self, *tasks: str) -> dict[str, float]:
        """Over these tasks together, or over all: speed if they generate, and how many prompts were cut."""
        for task in tasks:
            require(task in self.examples, f"{task} has not been evaluated. These have: {', '.join(self.examples)}.")
        examples = [example for task in tasks or self.examples for example in self.examples[task].values()]
        figures = speed_figures([own for example in examples for own in example.answers])
        return {**figures, "prompts_cut": sum(example.tokens_cut > 0 for example in examples)}

    # Requests

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        self._forget(requests)
        pairs = [self._pair(request) for request in requests]
        self._report_cuts(requests)
        return self._remember("loglikelihood", requests, self._loglikelihood_tokens([(None, *pair) for pair in pairs]))

    def _loglikelihood_tokens(self, requests: Sequence[tuple[Any, ...]], **_: Any) -> list[tuple[float, bool]]:
        pairs = [Pair(context, continuation) for _, context, continuation in requests]
        scores = log_likelihoods(self.model, pairs, self.options)
        return list(zip(scores, are_greedy(self.model, pairs, self.batch_size), strict=True))

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        self._forget(requests)
        # A diffusion model reads the last token's position too, so a window is one shorter than the context.
        width, totals = self.model.context_length - 1, []
        for request in tqdm(requests, desc="scoring", leave=False, disable=None):
            windows = get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, width, 1)
            pairs = map(make_disjoint_window, windows)
            totals.append(math.fsum(self.model.score([head], [tail], **self.options).item() for head, tail in pairs))
        return self._remember("loglikelihood_rolling", requests, totals)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        self._forget(requests)
        # A batch is of one task, so that its time is that task's.
        groups: dict[tuple[str, Sampler], dict[int, list[int]]] = defaultdict(dict)
        for index, request in enumerate(requests):
            context, settings = request.args
            sampler = self._example(request).sampler = sampler_for(self.model.sampler, settings, _task(request))
            # A prompt that is not cut may leave less room than was asked for. Its answer then counts as cut off.
            reserved = 1 if self.overlong == "refuse" else sampler.max_new_tokens
            prompt = self._fit(request, self.tok_encode(context) or [self.prefix_token_id], reserved)
            groups[_task(request), sampler][index] = prompt
        self._report_cuts(requests)
        texts = [""] * len(requests)
        for (task, sampler), prompts in groups.items():
            answers = answer(self.model, sampler, list(prompts.values()), self.batch_size, task)
            for index, own in zip(prompts, answers, strict=True):
                self._example(requests[index]).answers.append(own)
                texts[index] = own.generation.text
        return self._remember("generate_until", requests, texts)

    # Text, by the rules of the harness's `hf` model

    @property
    def eot_token_id(self) -> int:
        return self.model.codec.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self.model.codec.fingerprint[:16]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        codec = self.model.codec
        if add_special_tokens is None:  # A chat template may have written the BOS already.
            add_special_tokens = not string.startswith(codec.decode([self.prefix_token_id], special_tokens=True))
        return encode_any_text(string, codec, special_tokens=add_special_tokens)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is the start of the answer."""
        if self._template is None:
            raise UserError("This model's tokenizer has no chat template: evaluate it without chat.")
        history, start = (
            (chat_history, "") if add_generation_prompt else (chat_history[:-1], chat_history[-1]["content"])
        )
        return self._template.prompt(standard_messages(history), self.model.codec.tools) + start

    def _pair(self, request: Instance) -> Pair:
        context, continuation = request.args
        if context.strip():
            head, tail = self._encode_pair(context, continuation)
            if head + tail != self.tok_encode(context + continuation):
                # A token spans the join, and the harness's split would leave part of the continuation unscored.
                head, tail = self.tok_encode(context), self.tok_encode(continuation, add_special_tokens=False)
        else:
            head, tail = [self.prefix_token_id], self.tok_encode(context + continuation, add_special_tokens=False)
            tail = tail[1:] if tail[:1] == head else tail
        require(tail, f"{_name(request)}: the continuation is empty.")
        return Pair(self._fit(request, head, len(tail)), tail)

    def _fit(self, request: Instance, prompt: list[int], reserved: int) -> list[int]:
        context = self.model.context_length
        room = context - reserved
        if len(prompt) <= room:
            return prompt
        require(room >= 1, f"{_name(request)}: an answer of {reserved:,} tokens fills the context of {context:,}.")
        require(
            self.overlong != "refuse",
            f"{_name(request)}: its prompt of {len(prompt):,} tokens and its answer do not fit the model's context of "
            f"{context:,}. Use fewer shots, or set overlong to cut_start or cut_middle.",
        )
        example = self._example(request)
        example.tokens_cut = max(example.tokens_cut, len(prompt) - room)
        head = room // 2 if self.overlong == "cut_middle" else 0
        return prompt[:head] + prompt[head - room :]

    # Records

    def _forget(self, requests: Sequence[Instance]) -> None:
        self.examples |= {_task(request): {} for request in requests}
        for request in requests:
            self.examples[_task(request)][request.doc_id] = Example()

    def _example(self, request: Instance) -> Example:
        return self.examples[_task(request)][request.doc_id]

    def _report_cuts(self, requests: Sequence[Instance]) -> None:
        for task in dict.fromkeys(map(_task, requests)):
            if cut := self.figures(task)["prompts_cut"]:
                log.warning(f"{task}: {cut:,} of {len(self.examples[task]):,} prompts are cut to fit the context.")

    def _remember(self, kind: str, requests: Sequence[Instance], results: list[Any]) -> list[Any]:
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial(kind, request.args, result)
        return results


def _task(request: Instance) -> str:
    return request.task_name or "a request"


def _name(request: Instance) -> str:
    return _task(request) if request.doc_id is None else f"{_task(request)}, example {request.doc_id}"
