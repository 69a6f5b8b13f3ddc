"""PEFT's adapter folder: what a LoRA run has changed of its base model, and the way back."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from lit_dlm.errors import require

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
ROWS = ".token_adapter.trainable_tokens_delta"  # Despite the name, they replace the table's rows.


@dataclass(frozen=True)
class Difference:
    """Of an adapted model from its base."""

    weights: dict[str, Tensor]  # under PEFT's names, without the prefix
    rows: dict[str, list[int]]  # which of each table's
    whole_modules: list[str]
    is_rounded: bool  # whether training held the base in bf16, and that changed it

    @classmethod
    def of(cls, state: Mapping[str, Tensor], base: PreTrainedModel, name: str) -> "Difference":
        """`state` has its adapters apart. Whatever else differs is kept too, so that the sum is exact."""
        theirs = base.state_dict()
        weights = {key.replace(".default.", "."): value for key, value in state.items() if ".lora_" in key}
        frozen = {key.replace(".base_layer.", "."): value for key, value in state.items() if ".base_layer." in key}
        others = {
            key: value.float() for key, value in state.items() if ".lora_" not in key and ".base_layer." not in key
        }
        refusal = f"{name} is not the model that this run started from, or has changed since: name that with --base."
        require(theirs.keys() == frozen.keys() | others.keys(), refusal)
        if is_rounded := not all(value.float().equal(theirs[key]) for key, value in frozen.items()):
            round_to_bf16(base)
            require(all(value.float().equal(theirs[key]) for key, value in frozen.items()), refusal)
        changed = [key for key, value in others.items() if not value.equal(theirs[key].float())]
        modules = dict.fromkeys(key.rpartition(".")[0] for key in changed)
        embeddings, head = _tables(base)
        rows = {}
        if f"{head}.bias" not in changed:  # which rows cannot express
            if base.get_output_embeddings().weight is base.get_input_embeddings().weight:
                modules.pop(head, None)  # PEFT ties it
            for table in (table for table in (embeddings, head) if table in modules):
                now, before = others[f"{table}.weight"], theirs[f"{table}.weight"]
                differs = (now[: len(before)] != before).any(1).nonzero().flatten().tolist()
                rows[table] = [*differs, *range(len(before), len(now))]
                weights[table + ROWS] = now[rows[table]]
        whole = [module for module in modules if module not in rows]
        for module in whole:
            require(
                not any(key.startswith(f"{module}.") for key in frozen),
                f"PEFT cannot hold both the trained weights of {module} and its adapters: "
                "train with model.lora.adapters_only true.",
            )
            weights |= {key: value for key, value in others.items() if key.startswith(f"{module}.")}
        return cls(weights, rows, whole, is_rounded)

    def write(self, folder: Path, dtype: torch.dtype, *, base: str, scale: float) -> None:
        downs = {key.removesuffix(".lora_A.weight"): x for key, x in self.weights.items() if ".lora_A." in key}
        rank = len(next(iter(downs.values())))
        # Not by PEFT's own writer: its older releases warn of every key that a newer one has added.
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "inference_mode": True,
            "r": rank,
            "lora_alpha": scale * rank,
            "target_modules": list(downs),
            "modules_to_save": self.whole_modules or None,
            "trainable_token_indices": self.rows or None,
        }
        entries = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in config.items())
        (folder / CONFIG_FILE).write_text(f"{{\n{entries}\n}}\n")
        weights = {PREFIX + key: value.to(dtype, copy=True).contiguous() for key, value in self.weights.items()}
        save_file(weights, folder / WEIGHTS_FILE, {"format": "pt"})


def adapted_weights(
    base: PreTrainedModel, config: Mapping[str, Any], stored: Mapping[str, Tensor], vocab_size: int
) -> dict[str, Tensor]:
    """The state dict of the plain model that `base` is with this adapter."""
    state, left = base.state_dict(), {key.removeprefix(PREFIX): value.float() for key, value in stored.items()}

    def take(key: str) -> Tensor:
        require(key in left, f"Its {CONFIG_FILE} calls for {key}, which is not in {WEIGHTS_FILE}.")
        return left.pop(key)

    for module in config["target_modules"]:
        down, up = (take(f"{module}.lora_{half}.weight") for half in "AB")
        state[f"{module}.weight"] = state[f"{module}.weight"] + config["lora_alpha"] / config["r"] * (up @ down)
    for table, rows in (config.get("trainable_token_indices") or {}).items():
        before = state[f"{table}.weight"]
        state[f"{table}.weight"] = torch.nn.functional.pad(before, (0, 0, 0, vocab_size - len(before)))
        state[f"{table}.weight"][rows] = take(table + ROWS)
    state |= left  # whole modules
    if base.get_output_embeddings().weight is base.get_input_embeddings().weight:
        embeddings, head = _tables(base)
        state[f"{head}.weight"] = state[f"{embeddings}.weight"]
    return state


@torch.no_grad()
def round_to_bf16(model: PreTrainedModel) -> None:
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())


def find_base(name: str, saved: str) -> str:
    """A relative path is first looked for above `saved`, so that a copied folder of runs still works."""
    for folder in Path(saved).expanduser().resolve().parents if Path(saved).expanduser().exists() else ():
        if (folder / name).exists():
            return name if (folder / name).resolve() == Path(name).resolve() else str(folder / name)
    return name


def _tables(model: PreTrainedModel) -> tuple[str, str]:
    """The names of the embeddings and of the head."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]
