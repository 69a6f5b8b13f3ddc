"""A drafter against its target, at batch 1: `python benchmarks/speculation.py RUN PROMPTS [--limit 30]`.

The contenders take turns on each prompt, after a warm-up. Times include the prefill, and decoding is greedy.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
import yaml
from transformers import AutoModelForCausalLM

import lit_dlm
from lit_dlm.methods.dlite import DraftSampler
from lit_dlm.storage.sources import open_source

STOCK, OURS = "transformers.generate", "our AR"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("prompts")
    parser.add_argument("--limit", type=int, default=30)
    parser.add_argument("--max_new_tokens", type=int, default=128)
    parser.add_argument("--prompt_match", type=int, default=0, help="Adds a contender with this setting.")
    parser.add_argument(
        "--samplers", nargs="+", help="Contenders in place of the usual ones, such as '{tree: 15, adaptive: true}'."
    )
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    model, length = lit_dlm.load(arguments.run, dtype=getattr(torch, arguments.dtype)), arguments.max_new_tokens
    stock = AutoModelForCausalLM.from_pretrained(open_source(model.target).location, dtype=model.backbone.dtype)
    stock.to(model.device)
    data = lit_dlm.DataModule(test=arguments.prompts, limit=arguments.limit)
    data.attach(model.codec, model.context_length, seed=0)
    prompts = [question.token_ids for question in data.prompts("test")]
    tokens, seconds, same, drafted, rounds = (Counter[str]() for _ in range(5))

    def theirs(prompt: list[int], **settings: int) -> tuple[list[int], None]:
        ids = torch.tensor([prompt], device=model.device)
        mask = torch.ones_like(ids)
        output = stock.generate(ids, attention_mask=mask, max_new_tokens=length, do_sample=False, **settings)
        return output[0, len(prompt) :][:length].tolist(), None

    @torch.no_grad()
    def margin(prompt: list[int], expected: list[int], found: list[int]) -> float:
        """Between the two tokens' logits, where the answers first differ."""
        at = next(index for index, (a, b) in enumerate(zip(expected, found, strict=False)) if a != b)
        logits = stock(torch.tensor([prompt + expected[:at]], device=model.device)).logits[0, -1].float()
        return abs(float(logits[expected[at]] - logits[found[at]]))

    def ours(sampler: lit_dlm.Sampler) -> Callable:
        session = model.session(sampler=sampler, max_new_tokens=length)

        def answer(prompt: list[int]) -> tuple[list[int], lit_dlm.Generation]:
            # The session keeps what adaptive drafting has learnt, but may not keep a prefix: transformers cannot.
            session._engine._route(session._engine.sampler).group.forget_prefixes()
            result = session.generate(prompt)
            return result.token_ids, result

        return answer

    contenders: dict[str, Callable] = {
        STOCK: theirs,
        "transformers, prompt lookup": partial(theirs, prompt_lookup_num_tokens=7),
        OURS: ours(lit_dlm.Sampler()),
        f"DLite, K = {model.draft_length}": ours(DraftSampler()),
        "DLite, adaptive": ours(DraftSampler(adaptive=True)),
    }
    if arguments.prompt_match:
        contenders["DLite, adaptive, prompt match"] = ours(
            DraftSampler(adaptive=True, prompt_match=arguments.prompt_match)
        )
    if arguments.samplers:
        chosen = {text: ours(DraftSampler(**yaml.safe_load(text))) for text in arguments.samplers}
        contenders = {OURS: contenders[OURS], **chosen}
    first = next(iter(contenders))
    for contender in contenders.values():
        contender(prompts[0][-8:])
    for prompt in prompts:
        answers = {}
        for name, contender in contenders.items():
            started = time.perf_counter()
            answers[name], result = contender(prompt)
            seconds[name] += time.perf_counter() - started
            tokens[name] += len(answers[name])
            same[name] += answers[name] == answers[first]
            if answers[name] != answers[first]:
                print(f"{name} differs, at a logit margin of {margin(prompt, answers[first], answers[name]):.4f}")
            for source, record in result.stats.speculation.items() if result else ():
                drafted[name] += record.tokens * (source != "none")
                rounds[name] += record.rounds * (source != "none")

    speed = {name: tokens[name] / seconds[name] for name in contenders}
    print(f"{len(prompts)} prompts, {model.device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    width = max(map(len, speed)) + 1
    print(f"{'':<{width}}{'tokens/s':>9}{'× stock':>9}{'× our AR':>10}{'τ':>6}{'identical':>11}")
    for name, rate in speed.items():
        tau = f"{drafted[name] / rounds[name]:.2f}" if rounds[name] else ""
        over_stock = f"{rate / speed[STOCK]:.2f}" if STOCK in speed else ""
        print(f"{name:<{width}}{rate:>9.1f}{over_stock:>9}{rate / speed[OURS]:>10.2f}{tau:>6}{same[name]:>11}")


if __name__ == "__main__":
    main()
