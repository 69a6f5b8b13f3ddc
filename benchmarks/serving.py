"""Load an OpenAI server on this machine with agents' conversations and single prompts. Several take turns."""

import argparse
import asyncio
import ipaddress
import json
import os
import secrets
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
from tabulate import tabulate

from lit_dlm.data.readers.sources import open_source
from lit_dlm.errors import UserError, require

Messages = list[dict[str, Any]]
Conversation = list[Messages]  # the prompt of each turn


class Timing(NamedTuple):
    first_token: float  # seconds
    rest: float
    usage: dict[str, Any]


def conversations_of(source: str, turns: int) -> list[Conversation]:
    """Later turns see the recorded answers, so that every server reads the same prompts."""
    found = []
    for row in open_source(source).rows(as_prompts=True):
        question = row.record.get("question") or row.record.get("prompt")
        require(question or row.record.get("messages"), f"{row.where}: a row needs `messages`, `question` or `prompt`")
        messages = row.record.get("messages") or [{"role": "user", "content": question}]
        ends = [end for end, message in enumerate(messages) if end and message["role"] == "assistant"]
        found.append([messages[:end] for end in ends[:turns] or [len(messages)]])
    return found


def salted(conversations: Sequence[Conversation]) -> list[Conversation]:
    """With a new beginning, so that no server has them cached from an earlier level."""
    salt = secrets.randbelow(10**6)
    return [
        [[first | {"content": f"[{salt:06}] {first['content']}"}, *rest] for first, *rest in conversation]
        for conversation in conversations
    ]


async def ask(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Timing:
    started, first, usage = time.perf_counter(), None, None
    async with session.post(f"{url}/chat/completions", json=body, allow_redirects=False) as response:
        if response.status != 200:
            raise UserError(f"{url} answered {response.status}: {(await response.text())[:300]}")
        async for line in response.content:
            chunk = json.loads(line[5:]) if line.startswith(b"data: {") else {}
            require("error" not in chunk, f"{url} failed: {chunk.get('error')}")
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices", ()) if first is None else ():
                said = [value for key, value in choice.get("delta", {}).items() if key != "role"]
                first = time.perf_counter() if any(said) or choice.get("finish_reason") else None
    if first is None or usage is None:
        raise UserError(f"{url} ended a stream without an answer or its usage.")
    return Timing(first - started, time.perf_counter() - first, usage)


async def measure(
    url: str, conversations: Sequence[Conversation], concurrency: int, settings: dict[str, Any]
) -> dict[str, Any]:
    """Each of `concurrency` clients takes the next conversation when it has finished one."""
    key, timings = os.environ.get("LIT_DLM_API_KEY"), list[Timing]()
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),  # llama-server closes one after a stream
        timeout=aiohttp.ClientTimeout(),
        headers={"Authorization": f"Bearer {key}"} if key else {},
    ) as session:
        body = {**settings, "stream": True, "stream_options": {"include_usage": True}}

        async def client(left: Iterator[Conversation]) -> None:
            for messages in (messages for conversation in left for messages in conversation):
                timings.append(await ask(session, url, body | {"messages": messages}))

        await ask(session, url, body | {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2})
        started, left = time.perf_counter(), iter(conversations)
        await asyncio.gather(*(client(left) for _ in range(concurrency)))
        return figures(timings, time.perf_counter() - started)


def figures(timings: Sequence[Timing], seconds: float) -> dict[str, Any]:
    tokens = [timing.usage["completion_tokens"] for timing in timings]
    gaps = [timing.rest / (count - 1) for timing, count in zip(timings, tokens, strict=True) if count > 1]
    cached = [(timing.usage.get("prompt_tokens_details") or {}).get("cached_tokens") for timing in timings]
    return {
        "requests": len(timings),
        "first token, ms": 1000 * statistics.median(timing.first_token for timing in timings),
        "between tokens, ms": 1000 * statistics.median(gaps) if gaps else None,
        "tokens/s": sum(tokens) / seconds,
        "reuse": None if None in cached else sum(cached) / sum(timing.usage["prompt_tokens"] for timing in timings),
    }


def on_this_machine(url: str) -> str:
    host = urlsplit(url).hostname or ""
    if host != "localhost" and not ipaddress.ip_address(host).is_loopback:
        raise ValueError
    return url.rstrip("/")


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks serving", description=__doc__)
    add = parser.add_argument
    add("--url", nargs="+", type=on_this_machine, default=["http://127.0.0.1:8000/v1"], help="Each ends in /v1.")
    add("--model", help="The name to send, for servers that need one.")
    add("--data", nargs="+", default=[f"../shared/data/{name}.jsonl" for name in ("agent_traces", "gsm8k_test")])
    add("--concurrency", nargs="+", type=int, default=[1, 4, 16, 64])
    add("--rounds", type=int, default=2, help="Conversations for each client. A level has at least 8.")
    add("--turns", type=int, default=6, help="Of each conversation, from its start.")
    add("--max_tokens", type=int, default=128)
    add("--output", type=Path, default=Path("runs/benchmarks/serving.json"))
    args, rows = parser.parse_args(arguments), []
    if min(*args.concurrency, args.rounds, args.turns, args.max_tokens) < 1:
        parser.error("every count must be at least 1.")
    settings = {"temperature": 0, "max_tokens": args.max_tokens} | ({"model": args.model} if args.model else {})
    args.output.parent.mkdir(parents=True, exist_ok=True)
    try:
        for source, conversations in {source: conversations_of(source, args.turns) for source in args.data}.items():
            for concurrency in args.concurrency:
                chosen = list(islice(cycle(conversations), count := max(8, args.rounds * concurrency)))
                if count > len(conversations):
                    print(f"{source} has too few rows for {count}: repeats will raise the reuse.", file=sys.stderr)
                chosen = salted(chosen)
                for url in args.url:
                    found = asyncio.run(measure(url, chosen, concurrency, settings))
                    rows.append({"data": Path(source).stem, "concurrency": concurrency, "url": url, **found})
                    args.output.write_text(json.dumps(rows, indent=2))
    except (UserError, aiohttp.ClientError) as error:
        sys.exit(f"error: {error}")
    finally:
        print(tabulate(rows, "keys", "github", floatfmt=".2f", missingval="-"))
