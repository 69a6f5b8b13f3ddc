"""The YAML of configs: YAML 1.1, less the readings that nobody who writes a config means."""

import re
from typing import Any

import yaml
from yaml.constructor import ConstructorError

from lit_dlm.data.readers.text import undecoded
from lit_dlm.data.rows import checked_size
from lit_dlm.errors import UserError, first_line, require

MAX_CONFIG_CHARACTERS = 1_000_000  # PyYAML takes seconds for so many
_TAG = "tag:yaml.org,2002:"
# 1e-5 is a number. 2024-01-02, 1:30 and 010 stay text, which a setting that is a number then takes or refuses.
_NUMBERS = {
    "int": r"[-+]?(0|[1-9][0-9_]*|0x[0-9a-fA-F]+)$",
    "float": r"[-+]?(([0-9][0-9_]*\.[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9][0-9_]*[eE][-+]?[0-9]+|\.(inf|Inf|INF))$"
    r"|\.(nan|NaN|NAN)$",
}
_NO_BREAK_SPACE = re.compile("(^|:)\xa0")


class _Loader(yaml.SafeLoader):
    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        if node.style is None and _NO_BREAK_SPACE.search(node.value):
            raise ConstructorError(None, None, "a no-break space is no space to YAML; retype it", node.start_mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            if key.value in lines:
                problem = f"`{key.value}` is set in line {lines[key.value]} already; keep one of them"
                raise ConstructorError(None, None, problem, key.start_mark)
            lines[key.value] = key.start_mark.line + 1
        return node


_Loader.yaml_implicit_resolvers = {
    first: [(tag, rule) for tag, rule in rules if tag.removeprefix(_TAG) not in ("timestamp", "value", *_NUMBERS)]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _name, _rule in _NUMBERS.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(_rule), list("-+.0123456789"))


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(str, lambda dumper, text: dumper.represent_scalar(f"{_TAG}str", text, style='"'))


def load_yaml(text: str, name: str) -> Any:
    if bad := undecoded(text):
        raise UserError(f"{name}, line {bad[0] + 1}: {bad[1]}; save the file as UTF-8.")
    require(
        len(text) <= MAX_CONFIG_CHARACTERS, too_large := f"{name} has more than {MAX_CONFIG_CHARACTERS:,} characters."
    )
    try:
        loaded = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{name} is not valid YAML: {_cause(error, text)}.") from error
    try:
        size = checked_size(loaded, MAX_CONFIG_CHARACTERS)
    except UserError:
        raise UserError(f"{name} is nested too deeply, or its aliases repeat too much.") from None
    require(size <= MAX_CONFIG_CHARACTERS, too_large)
    return loaded


def unambiguous_yaml(value: Any) -> str:
    """Every string is in quotes, so that any other reader of YAML finds the same values."""
    return yaml.dump(value, Dumper=_Dumper, default_flow_style=True, sort_keys=False, width=1 << 30).strip()


def _cause(error: Exception, text: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return "it is nested too deeply" if isinstance(error, RecursionError) else first_line(error)
    mark, problem = error.problem_mark, error.problem
    if text[mark.index : mark.index + 1] == "\t":
        problem = "YAML takes no tab here; use spaces"
    elif error.context and error.context_mark and error.context_mark.line != mark.line:
        problem = f"{problem}, {error.context} from line {error.context_mark.line + 1}"
    line = text[text.rfind("\n", 0, mark.index) + 1 :].partition("\n")[0]
    return f"line {mark.line + 1}, {line.strip(' ')[:60]!r}: {problem}"
