"""The costs of a config's model, also if it starts from a run that has not happened yet."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jsonargparse import Namespace

from lit_dlm.config.files import config_of_run
from lit_dlm.config.parsed import Parsed
from lit_dlm.config.parser import Parser
from lit_dlm.costs.architecture import Architecture
from lit_dlm.costs.method import Costs
from lit_dlm.errors import require
from lit_dlm.runs.planning.fetching import as_fit_opens_it, model_names
from lit_dlm.runs.planning.planned_run import PlannedRun
from lit_dlm.storage.settings import import_class
from lit_dlm.storage.sources import open_source


class PlannedModel(NamedTuple):
    method: Any  # its class
    costs: Costs
    lineage: list[str]  # the model that it names, the one that this starts from, and so on


def planned_model(
    fit: Parsed, run: PlannedRun, overrides: Mapping[str, Any] | None = None, later: tuple[Path, ...] = ()
) -> PlannedModel:
    """`overrides` are the changes to the transformers config that the `later` configs make."""
    method: Any = import_class(fit.settings.model.class_path, trust_classes=True)
    settings = _arguments(method, fit.settings.model.init_args)
    name = model_names(fit)[0]
    overrides = {**(settings.get("config_overrides") or {}), **(overrides or {})}
    if config := config_of_run(name, beside=fit.arguments.configs):
        require(config.resolve() not in later, f"{name} starts from its own run.")
        earlier = planned_model(Parsed(["fit", "--config", str(config)]), run, overrides, (*later, config.resolve()))
        backbone, stored, lineage = earlier.costs.backbone, vars(earlier.costs.settings), earlier.lineage
    else:
        source = open_source(name)
        require(not source.refers_to, f"{name} holds no language model of its own: name its target.")
        with as_fit_opens_it(fit):
            backbone, lineage = Architecture.of(source.config(overrides)), []
        stored = source.method["init_args"] if source.method else {}
    costs = method.costs(settings, backbone, stored, run.precision, run.device_type)
    return PlannedModel(method, costs, [name, *lineage])


def _arguments(method: type, init_args: Namespace) -> dict[str, Any]:
    """What the method would be called with: its settings are built, and it is not."""
    parser = Parser(add_help=False)
    parser.add_class_arguments(method, "model", instantiate=False)
    return dict(vars(parser.instantiate(Namespace(model=init_args)).model))
