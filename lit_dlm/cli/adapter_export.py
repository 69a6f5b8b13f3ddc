"""The layout `peft`, which every method has: a LoRA run as an adapter of the model that it started from."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig

from lit_dlm.config.arguments import run_folder_of
from lit_dlm.errors import UserError, require
from lit_dlm.escaping import for_markdown
from lit_dlm.methods.base import Method
from lit_dlm.methods.exporting import Export
from lit_dlm.storage import formats
from lit_dlm.storage.adapters import Difference, find_base
from lit_dlm.storage.fingerprint import fingerprint_weights
from lit_dlm.storage.sources import BUILTIN, IN_MEMORY, Adapter, Checkpoint, Pretrained, Source, open_source

PEFT = "peft"
# What two configs of one model may differ in. The vocabulary's size is kept apart.
BOOKKEEPING = ("_name_or_path", "architectures", "dtype", "transformers_version", "vocab_size")

AUTOREGRESSIVE = """\
PEFT and transformers decode it one token at a time. `generate` goes by the base model's settings, unless it is given \
the `generation_config.json` of this folder."""
NOT_AUTOREGRESSIVE = """\
**PEFT cannot decode this model.** It opens, merges and saves the weights, and gives the model's logits if you pass \
the model's own inputs and attention mask. Its `generate` and its loss are those of a causal model: they run without \
an error, and mean nothing here. To decode elsewhere, export the run without `--layout peft`."""
OWN_WEIGHTS = """\
The method also has weights outside the language model, which only lit-dlm reads. Whatever decodes with them, such as \
diffusion, is not available through PEFT."""
LOCAL_BASE = (
    "The base model is a folder on this machine, so the adapter works only where that is. To share the adapter, "
    "upload the base, and export with its Hub name as --base."
)
ROUNDED_BASE = (
    "Training held the base model in bfloat16, which is coarser than its files. The adapter is exact only on a base "
    "that is loaded in bfloat16, as the card does."
)
CHANGED_CONFIG = (
    "The run changed the base model's config, which an adapter cannot record. Load the base as the card does."
)


def adapter_export(
    model: Method, source: Source, base_name: str | None, dtype: torch.dtype, generation: GenerationConfig
) -> tuple[Export, dict[str, Any]]:
    """With the `adapts` entry of its description. Unlike a method's own export, this reads all weights."""
    checkpoint = _checkpoint(source)
    assert checkpoint.method is not None
    method, stored, prefix = checkpoint.method, checkpoint.checkpoint, formats.BACKBONE_PREFIX
    base, config = _open_base(base_name, method["init_args"]["backbone"], source), checkpoint.config({})
    overrides = _changes(base.config({}), config)
    transformer = base.transformer(overrides)
    state = {key.removeprefix(prefix): value for key, value in stored["state_dict"].items() if key.startswith(prefix)}
    own = {key: value for key, value in checkpoint.method_weights().items() if not key.startswith(model.unsaved)}
    inherited = {key: value for key, value in base.method_weights().items() if key in own and value.equal(own[key])}
    fingerprint = fingerprint_weights(transformer.state_dict() | inherited)
    difference = Difference.of(state, transformer, base.name)
    grown_to = config.vocab_size if config.vocab_size != transformer.config.vocab_size else None

    def write(folder: Path, dtype: torch.dtype) -> None:
        difference.write(folder, dtype, base=base.location, scale=stored[formats.CHECKPOINT_KEY]["lora_scale"])
        generation.save_pretrained(folder)
        if trained := {key: value.clone() for key, value in own.items() if key not in inherited}:
            save_file(trained, folder / formats.METHOD_WEIGHTS_FILE)

    usage = [
        for_markdown("\n".join(_snippet(base.location, overrides, difference.is_rounded, grown_to))),
        AUTOREGRESSIVE if model.has_autoregressive_mode else NOT_AUTOREGRESSIVE,
        *[OWN_WEIGHTS] * bool(own),
    ]
    warnings = {
        _too_large(difference, dtype): difference.whole_modules,
        LOCAL_BASE: Path(base.location).is_dir(),
        ROUNDED_BASE: difference.is_rounded,
        CHANGED_CONFIG: overrides,
    }
    export = Export(
        summary=f"A PEFT adapter of {_size(difference.weights.values(), dtype)}: what training with LoRA has changed "
        "of the base model below, which is not in this folder.",
        usage="\n\n".join(usage),
        class_path=method["class_path"],
        sampler=model.sampler,
        init_args=method["init_args"],
        warnings=tuple(warning for warning, holds in warnings.items() if holds),
        write=write,
    )
    return export, {
        "fingerprint": fingerprint,
        "config_overrides": overrides,
        "vocab_size": config.vocab_size,
        "rounded": difference.is_rounded,
        "method_weights": sorted(inherited),
    }


def _checkpoint(source: Source) -> Checkpoint:
    """Only there are the adapters still apart."""
    require(not source.refers_to, f"{source} leaves its target as it is, so it has no adapter: leave --layout out.")
    require(not isinstance(source, Adapter), f"{source} is an adapter already: name its run, or leave --layout out.")
    require(
        source.method and source.method["init_args"].get("lora"),
        f"{source} was not trained with LoRA, so it has no adapter: train with --model.lora.rank 8 "
        "--model.lora.adapters_only true, or leave --layout out.",
    )
    if isinstance(source, Checkpoint):
        return source
    run = run_folder_of(source.name)
    if run is None or not (file := run / formats.LAST_CHECKPOINT).is_file():
        raise UserError(
            f"{source} has its adapters merged into the weights, and no {formats.LAST_CHECKPOINT} that keeps them "
            "apart: name a checkpoint, or a run that was trained with trainer.enable_checkpointing on."
        )
    checkpoint = Checkpoint(str(file), file)
    require(
        checkpoint.step == source.step,
        f"{source} is of step {source.step:,}, but the adapters in {file} are of step {checkpoint.step:,}: "
        "if you want those, name that file.",
    )
    return checkpoint


def _open_base(given: str | None, started_from: str, source: Source) -> Pretrained:
    name = find_base(started_from, source.name) if given is None else given
    require(
        not name.startswith((BUILTIN, IN_MEMORY)),
        f"An adapter needs a stored base model, and {name} is none: train with a folder or Hub name as "
        "model.backbone. If you have saved those very weights, name them with --base.",
    )
    try:
        base = open_source(name)
    except UserError as error:
        raise UserError(f"An adapter needs its base model. If that has moved, name it with --base. {error}") from error
    if not (isinstance(base, Pretrained) and base.is_stock):
        raise UserError(
            f"An adapter needs a base that transformers opens as a plain language model, and {name} is none: "
            f"make one with lit_dlm.load({name!r}, dtype=torch.float32).save(FOLDER), and name it with --base."
        )
    return base


def _changes(before: PreTrainedConfig, now: PreTrainedConfig) -> dict[str, Any]:
    stated, wanted = before.to_dict(), now.to_dict()
    return {
        key: wanted[key] for key in stated if key not in BOOKKEEPING and wanted.get(key, stated[key]) != stated[key]
    }


def _snippet(base: str, overrides: Mapping[str, Any], is_rounded: bool, grown_to: int | None) -> Iterator[str]:
    yield "import torch"
    yield "from peft import PeftModel"
    yield "from transformers import AutoModelForCausalLM, AutoTokenizer\n"
    arguments = [repr(base), "dtype=torch.bfloat16" if is_rounded else "dtype=torch.float32"]
    arguments += [f"**{overrides!r}"] * bool(overrides)
    yield f"base = AutoModelForCausalLM.from_pretrained({', '.join(arguments)})" + ".float()" * is_rounded
    if grown_to:
        yield f"base.resize_token_embeddings({grown_to}, mean_resizing=False)  # the adapter fills in the new rows"
    yield 'model = PeftModel.from_pretrained(base, "path/to/this/folder")'
    yield 'tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")'


def _too_large(difference: Difference, dtype: torch.dtype) -> str:
    low_rank = (value for key, value in difference.weights.items() if ".lora_" in key)
    return (
        f"The adapter takes {_size(difference.weights.values(), dtype)}, as the run also trained the embeddings, norms "
        f"and head in full. With model.lora.adapters_only true, a run's would take {_size(low_rank, dtype)}."
    )


def _size(weights: Iterable[Tensor], dtype: torch.dtype) -> str:
    megabytes = sum(weight.numel() for weight in weights) * dtype.itemsize / 1e6
    return f"{megabytes:,.0f} MB" if megabytes >= 10 else f"{megabytes:.2g} MB"
