"""Which engines serve an exported drafter, and by what command."""

import json
import shlex
from pathlib import Path
from typing import NamedTuple

#: Targets whose layers vLLM 0.36, SGLang 1.0 and llama.cpp all expose, by their source.
TAPPED = ("llama", "mistral", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "gpt_oss")


def served_name(target: str) -> str:
    """A Hub name, or the transformers folder of a run or model."""
    path = Path(target).expanduser()
    return str((path / "model" if (path / "model").is_dir() else path).resolve()) if path.exists() else target


class Served(NamedTuple):
    kind: str  # dflash or dspark
    target: str
    draft_length: int
    is_speculators: bool
    has_draft_vocabulary: bool
    anchor_predicts: bool
    mixes_causality: bool

    def obstacles(self) -> dict[str, list[str]]:
        """For each engine, what it would refuse, or ignore and so draft worse."""
        is_dflash = self.kind == "dflash"
        both = {
            "leave --layout speculators out": is_dflash and self.is_speculators,
            "train it without vocabulary_size": is_dflash and self.has_draft_vocabulary,
            "train it without anchor_predicts": is_dflash and self.anchor_predicts,
        }
        found = {
            "vLLM": {"leave --layout speculators out": self.is_speculators and self.mixes_causality},
            "SGLang": {**both, "train it without vocabulary_size": self.has_draft_vocabulary},
            "llama.cpp": {**both, "train it with all or none of its layers causal": self.mixes_causality},
        }
        return {engine: [cure for cure, applies in cures.items() if applies] for engine, cures in found.items()}

    def warnings(self) -> tuple[str, ...]:
        return tuple(
            f"{engine} cannot serve this drafter as it is: {', and '.join(cures)}."
            for engine, cures in self.obstacles().items()
            if cures
        )

    def commands(self, folder: str) -> str:
        target, length = self.target, self.draft_length
        config = json.dumps({"method": self.kind, "model": folder, "num_speculative_tokens": length})
        draft, named = shlex.quote(folder), shlex.quote(target)
        local = named if Path(target).exists() else f'"$(hf download --quiet {named})"'
        size = f" --speculative-dspark-block-size {length}" * (self.kind == "dspark")
        commands = {
            "vLLM": f"vllm serve {named} --speculative-config {shlex.quote(config)}",
            "SGLang": f"python -m sglang.launch_server --model-path {named} "
            f"--speculative-algorithm {self.kind.upper()} --speculative-draft-model-path {draft}{size}",
            "llama.cpp": f"python convert_hf_to_gguf.py {local} --outfile target.gguf\n"
            f"python convert_hf_to_gguf.py {draft} --target-model-dir {local} --outfile draft.gguf\n"
            f"llama-server -m target.gguf -md draft.gguf --spec-type draft-{self.kind} --spec-draft-n-max {length}",
        }
        return "\n".join(f"# {engine}\n{commands[engine]}" for engine, cures in self.obstacles().items() if not cures)
