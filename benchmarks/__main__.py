"""Measure lit-dlm against its peers, which take turns in one process. Run it on a quiet machine."""

import argparse
import gc
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import torch

import lit_dlm
from benchmarks import serving, tuning
from benchmarks.measuring import Comparison
from benchmarks.parts import attention, generation, host, llama_cpp_peer, methods, passes, steps, training
from benchmarks.report import HEADER, table_row, write_report
from benchmarks.subjects import SHAPES, Subject
from lit_dlm.console import set_up_console
from lit_dlm.data.chat.codec import Codec

Suite = dict[str, Callable[[], Iterator[Comparison]]]


def cpu_suite(model: str, source: str, small: bool) -> Suite:
    subject, cpu = cache(partial(Subject.pretrained, model)), torch.device("cpu")
    tokens, length, rounds = (16, 64, 1) if small else (64, 1024, 5)

    def prompts(count: int) -> list[list[int]]:
        data = lit_dlm.DataModule(test=source, limit=count)
        data.attach(Codec(subject().tokenizer, stop_token_ids=[]), subject().backbone.context_length, seed=0)
        return [question.token_ids for question in data.prompts("test")]

    return {
        "llama.cpp": lambda: llama_cpp_peer.against_llama_cpp(subject(), tokens, 2 * rounds),
        "generation": lambda: generation.one_prompt(subject(), tokens, rounds, cpu_targets=True),
        "batch": lambda: generation.many_prompts(subject(), prompts(64), tokens, min(rounds, 3)),
        "int8": lambda: generation.int8(subject(), prompts(8), tokens, rounds),
        "pass": lambda: passes.block_pass(subject(), 16, 5 * rounds, at_least=1.8),
        "guidance-16": lambda: passes.guided_pass(subject(), 16, 5 * rounds),
        "guidance-32": lambda: passes.guided_pass(subject(), 32, 5 * rounds),
        "host": lambda: host.steps(3 * rounds),
        "attention": lambda: attention.training(2 * length, (8, 8, 64), cpu, rounds),
        "training": lambda: training.against_transformers(model, length, min(rounds, 3)),
        "memory": lambda: training.memory_by_length(length // 2),
    }


def gpu_suite(device: torch.device, *, small: bool, compile_only: bool, tune: bool) -> Suite:
    length, heads, tokens, rounds = (128, (2, 1, 16), 16, 1) if small else (4096, (32, 8, 128), 64, 3)
    # Two layers need the same kernels as all.
    changes, rounds = ({"num_hidden_layers": 2}, 1) if compile_only else ({}, rounds)
    name = "small" if small else "Qwen3-8B"
    subject = cache(partial(Subject.random, name, device, **changes))
    shapes, compiled = (steps.SMALL_SHAPES, steps.SMALL_SHAPES[:1]) if small else (steps.SHAPES, steps.COMPILED_SHAPES)
    per_model: dict[str, Callable[[Subject], Iterator[Comparison]]] = {
        "steps": partial(steps.against_plain, shapes=shapes, rounds=3 * rounds),
        "guidance": partial(passes.guided_pass, size=32, rounds=6 * rounds, against_unguided=True),
        "generation": partial(generation.one_prompt, count=tokens, rounds=rounds, cpu_targets=False),
    }
    for context in dict.fromkeys(shape.context for shape in compiled):
        own = [shape for shape in compiled if shape.context == context]
        per_model[f"compiled-{context}"] = partial(steps.against_compiled, shapes=own, rounds=3 * rounds)

    def of_model(measure: Callable[[Subject], Iterator[Comparison]]) -> Iterator[Comparison]:
        return (replace(row, work=f"{name}: {row.work}") for row in measure(subject()))

    def tuned() -> Iterator[Comparison]:
        for shape, found in tuning.tune(SHAPES[name], device).items():
            times = [found.microseconds], [found.default_microseconds]
            yield Comparison(f"Matmul {shape}", "untuned", "µs", *times, note=str(found.tiles))

    # The most telling parts come first, in case time runs out.
    suite: Suite = {f"{name}-{part}": partial(of_model, measure) for part, measure in per_model.items()}
    if tune:
        return {"tune": tuned, f"{name}-steps": suite[f"{name}-steps"]}
    suite["attention"] = lambda: attention.training(length, heads, device, 6 * rounds, flex=True)
    long, short = methods.plain_text(4, length), methods.plain_text(8, length // 2)
    layers = changes.get("num_hidden_layers", 4)
    suite["training-8B"] = lambda: methods.block_dlm(name, long, device, rounds, layers)
    suite["training"] = lambda: methods.each_method(
        "small" if small else "Qwen3-0.6B", short, device, rounds, **changes
    )
    suite["split-kv"] = lambda: attention.decoding(2 * length, heads, device, 6 * rounds)
    if device.type == "cuda":
        variants = partial(steps.variants, shape=steps.Shape(1, 32, 128), rounds=20 * rounds)
        suite[f"{name}-variants"] = partial(of_model, variants)
    return suite


def main() -> None:
    if sys.argv[1:2] == ["serving"]:
        serving.main(sys.argv[2:])
        return
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", choices=["cpu", "gpu"], default="cpu", help="See also `serving --help`.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Of the cpu suite.")
    parser.add_argument("--prompts", default="hub:openai/gsm8k:main:test", help="Of the cpu suite: a data source.")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="Run these parts alone.")
    parser.add_argument("--small", action="store_true", help="Small shapes, to see that it runs. Needs no GPU.")
    parser.add_argument("--tune", action="store_true", help="Of the gpu suite: write the table of tiles, and time it.")
    parser.add_argument("--compile-only", action="store_true", help="Of the gpu suite: fill the compilers' caches.")
    parser.add_argument("--output", type=Path, help="Gets .json and .md. By default runs/benchmarks/SUITE.")
    args = parser.parse_args()
    device = torch.device("cuda" if args.suite == "gpu" and torch.cuda.is_available() else "cpu")
    if args.suite == "gpu" and device.type == "cpu" and not args.small:
        parser.error("there is no CUDA device. With --small the gpu suite runs on the CPU.")
    if args.tune and device.type == "cpu":
        parser.error("--tune is for the gpu suite on a CUDA device.")
    if args.suite == "gpu":
        suite = gpu_suite(device, small=args.small, compile_only=args.compile_only, tune=args.tune)
    else:
        suite = cpu_suite(args.model, args.prompts, args.small)
    if unknown := set(args.only or ()) - set(suite):
        parser.error(f"unknown part {', '.join(unknown)}: choose from {', '.join(suite)}.")

    if "llama.cpp" in suite and not args.only and (args.small or not find_spec("llama_cpp")):
        del suite["llama.cpp"]
        print("Left out: llama.cpp, which needs a real model and `pip install '.[benchmarks]'`.", file=sys.stderr)

    set_up_console()
    stem, rows, failures = args.output or Path("runs/benchmarks", args.suite), [], {}

    def report() -> None:
        if not args.compile_only:
            write_report(stem, rows, failures, device)

    print(HEADER)
    for name in args.only or suite:
        torch.manual_seed(0)
        try:
            for row in suite[name]():
                rows.append(row)
                print(table_row(row), flush=True)
                report()
        except Exception as error:  # one part's fault should not cost the others' time on a GPU
            failures[name] = f"{type(error).__name__}: {error}"
            print(error if isinstance(error, lit_dlm.UserError) else traceback.format_exc(), file=sys.stderr)
        gc.collect()
        torch.cuda.empty_cache()
        report()
    print(f"\nThe table is in {stem}.md, and the samples in {stem}.json.")
    sys.exit(f"Failed: {', '.join(failures)}." if failures else 0)


if __name__ == "__main__":
    main()
