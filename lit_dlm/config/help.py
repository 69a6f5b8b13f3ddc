"""`--help` for `fit`, `validate`, `test` and `predict`: only the settings that matter to each."""

import argparse

from jsonargparse import DefaultHelpFormatter

from lit_dlm.program import COMMANDS, program

EXAMPLES = {
    "fit": "--config FILE [--data.train FILE]",
    "validate": "--ckpt_path RUN [--data.val FILE]",
    "test": "--ckpt_path RUN --data.test FILE",
    "predict": "--ckpt_path RUN --data.predict FILE --output FILE",
}
DEVICES = {
    "accelerator": "auto, cpu or cuda.",
    "devices": "How many, or a list of them. Each gets a process.",
    "num_nodes": "How many machines.",
    "precision": "By default bf16-mixed on a GPU that has it, otherwise 32-true.",
}
TRAINING = {
    "strategy": "For FSDP, add --config trainer/fsdp.",
    "max_steps": "Optimiser steps, and the length of the learning rate's schedule.",
    "max_epochs": "The same, in passes over the data.",
    "max_time": "Stop and save after DD:HH:MM:SS.",
    "accumulate_grad_batches": "Cut each step into this many passes, for less memory. The result is the same.",
    "gradient_clip_val": "The largest norm of the gradient.",
    "val_check_interval": "Validate after this many steps, and always at the end.",
    "log_every_n_steps": "For TensorBoard.",
    "callbacks": "Ablations and diagnostics: see configs/callbacks/.",
    "default_root_dir": "The run's folder. By default runs/<config folder>-<config name>.",
}
_READING = ("fields", "encoding", "batch_size")
_EXAMPLES = ("train", "val", "val_size", "max_length", "overlong", "cache_dir", *_READING)
DATA = {
    "fit": (*_EXAMPLES, "test", "token_budget", "num_workers"),
    "validate": _EXAMPLES,
    "test": ("test", "limit", "samples", "replay", *_READING),
    "predict": ("predict", "limit", "replay", *_READING),
}


class _Formatter(DefaultHelpFormatter):
    def _expand_help(self, action: argparse.Action) -> str:
        """Lightning's types and subclasses would fill screens."""
        return str(action.help) if action.dest.startswith("trainer.") else super()._expand_help(action)


def shorten_help(parser: argparse.ArgumentParser, command: str) -> None:
    """Only for a parser that is about to print its help: jsonargparse leaves hidden settings out of configs too."""
    parser.usage = f"{program()} {command} {EXAMPLES[command]} [--section.key value ...]"
    parser.description = f"{COMMANDS[command]}. Flags beat --config, which beats --ckpt_path."
    parser.epilog = (
        f"`{program()} {command} --model.help BlockDLM` explains a method's settings, and "
        "`--model BlockDLM --model.sampler.help ThresholdSampler` a sampler's. The other settings of Lightning's "
        "Trainer work too: --print_config lists them."
    )
    parser.formatter_class = _Formatter
    trainer = DEVICES | (TRAINING if command == "fit" else {})
    for group in parser._action_groups:
        for action in group._group_actions:
            section, _, key = action.dest.partition(".")
            if section == "trainer":
                group.title, action.help = "Devices and training", trainer.get(key, argparse.SUPPRESS)
            elif section == "data" and key not in DATA[command]:
                action.help = argparse.SUPPRESS
