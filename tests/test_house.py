"""The source's shape: no import cycle, no crowded folder, and private names only where they belong."""

import ast
import inspect
import re
from collections import Counter, defaultdict
from functools import cache, partial
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import grimp
import lightning
import pytest
import torch

from tests.tiny import ROOT

FOLDERS = (
    "benchmarks",
    "configs",
    "docs",
    "examples",
    "kernels",
    "lit_dlm",
    "notebooks",
    "results",
    "scripts",
    "tests",
)
MOST_FILES = 16
# Users' commands name each sweep by its path, so these cannot move.
CATALOGUES = {"configs/sweeps"}
PUBLIC = ("lit_dlm", "lit_dlm.extending", "lit_dlm.callbacks", "lit_dlm_kernels")
PACKAGE = ROOT / "lit_dlm"
LIGHTNING_INTERNALS = PACKAGE / "training" / "lightning_internals.py"
PRIVATE_DEFINITION = re.compile(r"(?:def |self\.)(_[a-z]\w*)")


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@cache
def tree(file):
    return ast.parse(file.read_text(encoding="utf-8"))


def imports(node):
    """Pairs of a module and a name from it. A whole module has the name None."""
    for child in ast.walk(node):
        if isinstance(child, ast.ImportFrom):
            yield from (("." * child.level + (child.module or ""), alias.name) for alias in child.names)
        elif isinstance(child, ast.Import):
            yield from ((alias.name, None) for alias in child.names)


# Layout


@pytest.mark.parametrize("package", ["lit_dlm", "lit_dlm_kernels"])
def test_no_modules_or_subpackages_import_each_other(package):
    graph = grimp.build_graph(package, cache_dir=None)
    # `lit_dlm` itself imports only for type checkers, and on first use of a name.
    edges = [
        (importer.split("."), imported.split("."))
        for importer in graph.modules - {"lit_dlm"}
        for imported in graph.find_modules_directly_imported_by(importer)
    ]
    assert edges
    for depth in range(2, max(module.count(".") for module in graph.modules) + 2):
        needs = defaultdict(set)
        for importer, imported in edges:
            if importer[:depth] != imported[:depth]:
                needs[".".join(importer[:depth])].add(".".join(imported[:depth]))
        TopologicalSorter(needs).prepare()  # its error lists the cycle


def test_no_folder_is_crowded():
    files = (path.relative_to(ROOT) for folder in FOLDERS for path in (ROOT / folder).rglob("[!.]*") if path.is_file())
    counts = Counter(file.parent.as_posix() for file in files if not {"__pycache__", "fixtures"} & set(file.parts))
    assert {folder for folder, count in counts.items() if count > MOST_FILES} == CATALOGUES


# What can be done inside the package can be done outside it


def private_imports(file, own=()):
    """What the file takes from this project, other than public names and those from its `own` packages."""
    public = [getattr(module, name) for module in map(import_module, PUBLIC) for name in module.__all__]
    return [
        f"{file.relative_to(ROOT)}: {module} {name or ''}"
        for module, name in imports(tree(file))
        if module.startswith(("lit_dlm", ".")) and module not in own and not module.startswith(dotted(own))
        if not (module in PUBLIC if name is None else any(getattr(import_module(module), name) is x for x in public))
    ]


def dotted(packages):
    return tuple(f"{package}." for package in packages)


def test_the_built_in_methods_use_only_public_names():
    # Which methods may build on each other is a contract of import-linter's.
    folders = [file.parent for file in PACKAGE.glob("methods/*/module.py")]
    assert len(folders) >= 5
    own = [module_name(folder) for folder in folders]
    assert [found for folder in folders for file in folder.rglob("*.py") for found in private_imports(file, own)] == []


def test_the_built_in_studies_use_only_public_names():
    callbacks = import_module("lit_dlm.callbacks")
    classes = [value for name in callbacks.__all__ if inspect.isclass(value := getattr(callbacks, name))]
    files = {Path(inspect.getfile(cls)) for cls in classes if callbacks.Study in cls.__mro__[1:]}
    assert len(files) >= 5
    assert [found for file in files for found in private_imports(file)] == []


def test_the_examples_import_only_from_public_modules():
    methods = [module_name(file.parent) for file in PACKAGE.glob("methods/*/module.py")]
    for file in ROOT.glob("examples/*.py"):
        modules = {module for module, _ in imports(tree(file)) if module.startswith("lit_dlm")}
        assert modules <= {*PUBLIC, *methods, "lit_dlm.analysis"}, file


# Lightning's private names


@cache
def private_names(file):
    return set(PRIVATE_DEFINITION.findall(Path(file).read_text(encoding="utf-8")))


@cache
def lightnings_names():
    names = set().union(*map(private_names, Path(lightning.__file__).parent.rglob("*.py")))
    return names - {*dir(torch.nn.Module()), *dir(torch.Tensor)}


def is_self(node):
    return ast.unparse(node) in ("self", "super()")


def lightning_internals_in(source, classes):
    """The private names of Lightning that a parsed module uses. `classes` gives a class of it by name."""
    for module, name in imports(source):
        if module.startswith(("lightning", "pytorch_lightning")) and "._" in f"{module}.{name}":
            yield name or module
    known = lightnings_names()
    own = {node.attr for node in ast.walk(source) if isinstance(node, ast.Attribute) and is_self(node.value)}
    for node in ast.walk(source):
        match node:
            case ast.Attribute(value=owner, attr=name) if name in known and name not in own and not is_self(owner):
                yield name
            case ast.Call(ast.Name("getattr" | "setattr" | "hasattr"), [_, ast.Constant(name), *_]) if name in known:
                yield name
    for definition in (node for node in source.body if isinstance(node, ast.ClassDef)):
        if suspects := known & set(PRIVATE_DEFINITION.findall(ast.unparse(definition).replace("super().", "self."))):
            for base in classes(definition.name).__mro__:
                if base.__module__.startswith("lightning."):
                    yield from suspects & private_names(inspect.getfile(base))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("trainer.fit_loop._should_accumulate()", {"_should_accumulate"}),
        ("getattr(trainer, '_signal_connector')", {"_signal_connector"}),
        ("from lightning.pytorch.loops import _FitLoop", {"_FitLoop"}),
        ("class LightningModule:\n def f(self): return self._trainer", {"_trainer"}),
        ("class Callback:\n def f(self): return self._trainer", set()),
    ],
)
def test_a_private_name_of_lightning_is_told_from_ours(code, expected):
    assert set(lightning_internals_in(ast.parse(code), lambda name: getattr(lightning, name))) == expected


def class_in(file, name):
    # The adapters' classes derive from those of an optional package, which is slow to import.
    is_adapter = any(module.startswith(("mteb", "lm_eval")) for module, _ in imports(tree(file)))
    return object if is_adapter else getattr(import_module(module_name(file)), name)


def test_lightnings_private_names_are_used_in_one_file():
    found = {
        f"{file.relative_to(ROOT)}: {name}"
        for file in {*PACKAGE.rglob("*.py"), *ROOT.glob("examples/*.py")} - {LIGHTNING_INTERNALS}
        for name in lightning_internals_in(tree(file), partial(class_in, file))
    }
    assert not found, "\n".join(sorted(found))
