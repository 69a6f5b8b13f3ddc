"""The built-in task: word problems that a tiny model can learn on a CPU, and a tokenizer for them.

    Ann has 7 pens , buys 5 , loses 3 . how many ?
    7 + 5 = 12 , 12 - 3 = 9 , so Ann has 9 pens #### 9

Each step needs the one before it, and the conclusion has several wordings of different lengths.
So tokens that are decoded together can disagree.
"""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeVar

T = TypeVar("T")

SPLIT_SIZES = {"train": 40_000, "val": 256, "test": 512}
MAX_VALUE = 19  # of the start and of every result
MAX_CHANGE = 9

NAMES = ("Ann", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gus", "Hana")
OBJECTS = ("pens", "books", "coins", "cards", "eggs", "shells")
GAINS = ("buys", "finds", "gets", "wins")
LOSSES = ("loses", "sells", "drops", "lends")
QUESTION = "{name} has {start} {objects} , {events} . how many ?"
CONCLUSIONS = (
    "so {name} has {result} {objects}",
    "that leaves {name} with {result} {objects}",
    "{result} {objects} remain",
)

EQUATION = "{before} {sign} {change} = {after}"
FREE_STEPS = (
    EQUATION,
    "{after} = {before} {sign} {change}",
    "{name} {verb} {change} , so has {after}",
    "{verb} {change} , {after} {objects} remain",
)

# The Qwen2 tokenizer class adds a token of this name to any vocabulary that lacks it.
EOS = "<|endoftext|>"
ROLE_TOKENS = ("<|system|>", "<|user|>", "<|assistant|>")
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message['role'] not in ['system', 'user', 'assistant'] %}"
    "{{ raise_exception('unknown role ' + message['role']) }}"
    "{% endif %}"
    "<|{{ message['role'] }}|>{{ message['content'] }}" + EOS + "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@dataclass(frozen=True)
class Difficulty:
    step_counts: tuple[int, ...] = (2, 3, 4)
    steps: tuple[str, ...] = (EQUATION,)  # each step takes one of these wordings
    whole_answer: bool = False  # grade every word, and not the final number alone


STANDARD = Difficulty()
TASKS = {
    "word_problems": STANDARD,
    "word_problems_hard": Difficulty(step_counts=(2, 3), steps=FREE_STEPS, whole_answer=True),
}


def generate(split: str, difficulty: Difficulty = STANDARD) -> list[dict[str, str]]:
    """The rows of a split. No two splits share a problem, and none repeats within val or test."""
    rng = random.Random(f"word problems: {split}")
    rows: list[dict[str, str]] = []
    seen: set[tuple[int, ...]] = set()
    while len(rows) < SPLIT_SIZES[split]:
        problem = _draw_problem(rng, difficulty)
        if _split_of(problem) == split and (split == "train" or problem not in seen):
            seen.add(problem)
            rows.append(_put_in_words(problem, rng, difficulty))
    return rows


def build_tokenizer() -> Any:
    """One token for each word of the task, with the space after it, and one for each byte of other text.

    The words are added tokens, not merges, because `AutoTokenizer` swaps in Qwen2's own pre-tokenizer,
    which splits numbers, whenever the model beside it is a Qwen2.
    """
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()

    numbers = [str(number) for number in range(MAX_VALUE + 1)]
    phrases = " ".join([QUESTION, *CONCLUSIONS, "+ - = ####"])
    fixed = [word for word in phrases.split() if not word.startswith("{")]
    words = dict.fromkeys([*numbers, *NAMES, *OBJECTS, *GAINS, *LOSSES, *fixed])
    # No space follows the number that ends an answer. Single digits are bytes already.
    tokens = [f"{word} " for word in words] + numbers[10:]
    backend.add_tokens([AddedToken(token, normalized=False) for token in tokens])
    backend.add_special_tokens([EOS, *ROLE_TOKENS])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, chat_template=CHAT_TEMPLATE)


def _draw_problem(rng: random.Random, difficulty: Difficulty) -> tuple[int, ...]:
    """The start value, then the signed changes."""
    problem = [_pick(rng, range(MAX_VALUE + 1))]
    for _ in range(_pick(rng, difficulty.step_counts)):
        lowest, highest = max(-MAX_CHANGE, -sum(problem)), min(MAX_CHANGE, MAX_VALUE - sum(problem))
        problem.append(_pick(rng, [*range(lowest, 0), *range(1, highest + 1)]))
    return tuple(problem)


def _split_of(problem: tuple[int, ...]) -> str:
    bucket = hashlib.blake2b(repr(problem).encode(), digest_size=1).digest()[0] % 16
    return {0: "val", 1: "test"}.get(bucket, "train")


def _put_in_words(problem: tuple[int, ...], rng: random.Random, difficulty: Difficulty) -> dict[str, str]:
    start, *changes = problem
    values = list(accumulate(problem))
    slots = {"name": _pick(rng, NAMES), "objects": _pick(rng, OBJECTS), "start": start, "result": values[-1]}
    events, parts = [], []  # A part of the answer is listed in all its wordings.
    for change, (before, after) in zip(changes, pairwise(values), strict=True):
        verb, sign = (_pick(rng, GAINS), "+") if change > 0 else (_pick(rng, LOSSES), "-")
        events.append(f"{verb} {abs(change)}")
        step = {"before": before, "after": after, "change": abs(change), "sign": sign, "verb": verb}
        parts.append([wording.format(**step, **slots) for wording in difficulty.steps])
    parts.append([f"{conclusion.format(**slots)} #### {values[-1]}" for conclusion in CONCLUSIONS])
    row = {
        "question": QUESTION.format(events=" , ".join(events), **slots),
        "answer": " , ".join(_pick(rng, wordings) if len(wordings) > 1 else wordings[0] for wordings in parts),
    }
    if difficulty.whole_answer:
        # Of the task's characters, only the plus needs escaping.
        row["answer_pattern"] = " , ".join(f"({'|'.join(wordings)})" for wordings in parts).replace("+", r"\+")
    return row


def _pick(rng: random.Random, options: Sequence[T]) -> T:
    # Of all the generator's methods, Python promises the same stream in every version only for random().
    return options[int(rng.random() * len(options))]
