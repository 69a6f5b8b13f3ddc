"""A sweep file, and the settings that it spans."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from lit_dlm.analysis.figures import Plot
from lit_dlm.analysis.sweeps import TEXT_COLUMNS
from lit_dlm.config.arguments import as_text
from lit_dlm.config.files import SUFFIXES, locate_config
from lit_dlm.errors import UserError, did_you_mean, require
from lit_dlm.evaluation import likelihood

KEYS = ("title", "base", "set", "seeds", "grid", "baseline", "measures", "figure")
TEST_PREFIX = "test."
DECODING_KEYS = ("model.sampler", "model.init_args.sampler", "data.test", "data.limit", "data.samples", "data.replay")
OWN_KEYS = {"seed_everything": "seeds", "trainer.default_root_dir": "--output", "test.output": "--output"}

Overrides = Mapping[str, Any]


@dataclass(frozen=True)
class Setting:
    """One value of each axis, as the arguments of `fit` and of `test`."""

    labels: dict[str, str]
    training: tuple[str, ...]
    decoding: tuple[str, ...]

    def __str__(self) -> str:
        return ", ".join(f"{axis} {label}" for axis, label in self.labels.items())


@dataclass(frozen=True)
class Sweep:
    title: str
    base: list[str]
    fixed: Overrides
    seeds: list[int]
    grid: dict[str, dict[str, Overrides]]  # by axis and label
    measures: list[str]
    plot: Plot
    baseline: tuple[str, str]  # the axis that is compared, and its label in the baseline

    @classmethod
    def parse(cls, file: Mapping[str, Any], name: str) -> "Sweep":
        _refuse_unknown(file, KEYS, "A sweep")
        require(file.get("base"), "A sweep needs `base`: the config, or list of configs, that its points change.")
        require(isinstance(file.get("grid"), dict) and file["grid"], "A sweep needs `grid`, with at least one axis.")
        seeds = file.get("seeds", [0])
        require(
            isinstance(seeds, list)
            and seeds
            and all(type(seed) is int for seed in seeds)
            and len({*seeds}) == len(seeds),
            f"`seeds` must be a list of different whole numbers, such as [0, 1, 2], not {seeds}.",
        )
        grid = {str(axis): _axis(str(axis), values) for axis, values in file["grid"].items()}
        measures = _strings(file.get("measures") or ["accuracy", "tpf"])
        for taken in grid.keys() & {"seed", "seeds", *TEXT_COLUMNS, *measures}:
            raise UserError(f"An axis cannot be named {taken}, which is a column of the results.")
        figure = _overrides(file.get("figure"), "`figure`")
        _refuse_unknown(figure, [field.name for field in fields(Plot)], "`figure`")
        (plot := Plot(**figure)).check(list(grid), measures)
        fixed = _overrides(file.get("set"), "`set`")
        # Scoring the references takes as long as answering, so it is left out unless it is shown.
        scores = any(measure in likelihood.MEASURES for measure in measures)
        fixed = {"test.perplexity": scores, **fixed}
        baseline = _baseline(_overrides(file.get("baseline"), "`baseline`"), grid)
        title = name if file.get("title") is None else str(file["title"])
        return cls(title, _strings(file["base"]), fixed, seeds, grid, measures, plot, baseline)

    def settings(self, swaps: Mapping[str, str], last: Overrides) -> Iterator[Setting]:
        """`swaps` replaces the names of configs, and `last` beats all but the axes."""
        for labels in itertools.product(*self.grid.values()):
            chosen = [values[label] for values, label in zip(self.grid.values(), labels, strict=True)]
            configs, flags = self.base, dict[str, list[str]](training=[], decoding=[])
            for key, value in itertools.chain.from_iterable(layer.items() for layer in (self.fixed, last, *chosen)):
                require(key not in OWN_KEYS, f"A sweep sets {key} itself: use {OWN_KEYS.get(key)}.")
                if key in ("base", "config"):
                    configs = [*(configs if key == "config" else ()), *_strings(value)]
                else:
                    if _is_config(value) and config_key(value) in swaps:
                        value = str(locate_config(swaps[config_key(value)]))
                    decodes = key.startswith(TEST_PREFIX) or f"{key}.".startswith(tuple(f"{k}." for k in DECODING_KEYS))
                    flags["decoding" if decodes else "training"].append(
                        f"--{key.removeprefix(TEST_PREFIX)}={as_text(value)}"
                    )
            training = (*(f"--config={swaps.get(config_key(name), name)}" for name in configs), *flags["training"])
            yield Setting(dict(zip(self.grid, labels, strict=True)), training, tuple(flags["decoding"]))

    def swaps(self, bases: Sequence[str]) -> dict[str, str]:
        """For all of a study's models or none, so that no oversight sets the user's model against a tiny one."""
        swaps = {config_key(old or self.base[0]): new for old, _, new in (base.rpartition("=") for base in bases)}
        layers = [{"base": self.base}, self.fixed, *(layer for axis in self.grid.values() for layer in axis.values())]
        models, overlays = set[str](), set[str]()  # An overlay only goes on top of another config.
        for key, value in (item for layer in layers for item in layer.items()):
            if key in ("base", "config") or _is_config(value):
                first, *others = map(config_key, _strings(value))
                (overlays if key == "config" else models).add(first)
                overlays.update(others)
        for old in swaps:
            require(old in models | overlays, f"--base: the sweep names no config {old}.")
        for left in sorted(models - swaps.keys()) if swaps.keys() & models else ():
            raise UserError(f"The sweep also uses {left}: add --base {left}=CONFIG, which may be the same again.")
        return swaps


def config_key(name: str) -> str:
    """The same for `tiny/sigma` and `configs/tiny/sigma.yaml`."""
    return name.removeprefix("configs/").removesuffix(".yaml")


def _is_config(value: Any) -> bool:
    return isinstance(value, str) and value.endswith(SUFFIXES)


def _axis(name: str, values: Any) -> dict[str, Overrides]:
    """A key with a list of values, or any name with a mapping from labels to overrides."""
    require(isinstance(values, list | dict) and values, f"The axis {name} needs a list of values, or named overrides.")
    if isinstance(values, dict):
        return {as_text(label): _overrides(entry, f"{name}: {label}") for label, entry in values.items()}
    axis: dict[str, Overrides] = {as_text(value): {name: value} for value in values}
    require(len(axis) == len(values), f"The axis {name} has a value twice.")
    return axis


def _baseline(given: Overrides, grid: Mapping[str, Mapping[str, Overrides]]) -> tuple[str, str]:
    """By default the first value of the first axis."""
    require(len(given) <= 1, f"`baseline` names one axis, so that one thing varies, and not {', '.join(given)}.")
    axis = next(iter(given or grid))
    require(axis in grid, f"`baseline` names {axis}, which is no axis. The axes are: {', '.join(grid)}.")
    label = as_text(given[axis]) if given else next(iter(grid[axis]))
    require(label in grid[axis], f"`baseline`: {axis} has no value {label}. It has: {', '.join(grid[axis])}.")
    return axis, label


def _overrides(value: Any, where: str) -> dict[str, Any]:
    require(value is None or isinstance(value, dict), f"{where} must be `key: value` pairs, not {value!r}.")
    return {str(key): item for key, item in (value or {}).items()}


def _refuse_unknown(given: Mapping[str, Any], known: Sequence[str], where: str) -> None:
    for key in given.keys() - set(known):
        raise UserError(f"{where} has no key {key}." + did_you_mean(str(key), known, f"It has: {', '.join(known)}."))


def _strings(value: Any) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list) else [value])]
