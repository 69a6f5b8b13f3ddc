"""Put GSM8K's test questions after conversations of several lengths, for configs/studies/context_length.yaml."""

import argparse
import json
from itertools import accumulate, islice
from pathlib import Path

from lit_dlm.data.readers.sources import open_source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("answers", help="A file of `predict`. Its questions and answers become the earlier turns.")
    parser.add_argument("--questions", default="hub:openai/gsm8k:main:test", help="Rows with a `question`.")
    parser.add_argument("--limit", type=int, default=24, help="How many of them.")
    parser.add_argument("--tokens", type=int, nargs="+", default=[0, 1024, 4096], help="Before the question, at most.")
    parser.add_argument("--output", type=Path, default=Path("runs/long_prompts"), help="A folder.")
    given = parser.parse_args()

    answers = [row.record for row in open_source(given.answers).rows(as_prompts=True)]
    ended = [row for row in answers if row.get("finish_reason") == "stop"]
    # Each prompt's count includes the system message, which a conversation has only once.
    lengths = list(accumulate(len(row["prompt_token_ids"]) + len(row["token_ids"]) for row in ended))
    if not lengths or lengths[-1] < max(given.tokens):
        parser.error(f"{given.answers} has fewer than {max(given.tokens):,} tokens in answers that ended.")
    rows = islice(open_source(given.questions).rows(as_prompts=True), given.limit)
    questions = [{"role": "user", "content": row.record["question"]} for row in rows]
    given.output.mkdir(parents=True, exist_ok=True)
    for tokens in given.tokens:
        earlier = [
            {"role": role, "content": text}
            for row, length in zip(ended, lengths, strict=True)
            for role, text in (("user", row["input"]["question"]), ("assistant", row["text"]))
            if length <= tokens
        ]
        lines = (json.dumps({"messages": [*earlier, question]}) + "\n" for question in questions)
        (given.output / f"{tokens}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
