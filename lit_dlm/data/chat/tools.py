"""Tools' schemas and calls, in the form of OpenAI's API, with the arguments as an object."""

from collections.abc import Mapping, Sequence
from typing import Any

from lit_dlm.data.chat.values import is_blank, parsed, preview
from lit_dlm.data.rows import checked_size
from lit_dlm.errors import UserError, require

Tools = Sequence[Mapping[str, Any]]

# OpenAI's, LangChain's, Llama 3's and Anthropic's
_ARGUMENT_KEYS = ("arguments", "args", "parameters", "input")
_CALL_KEYS = ("id", "call_id", "index", "type", "name", "function", *_ARGUMENT_KEYS)
_PYTHON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


def standard_tools(tools: object) -> Tools | None:
    """A list of JSON schemas. Tables often store it as one JSON string, or each schema as one."""
    checked_size(tools := parsed(tools))
    if tools is None or tools == "":
        return None
    schemas: list[Any] = list(map(parsed, tools)) if isinstance(tools, list | tuple) else [None]
    if not all(isinstance(schema, Mapping) for schema in schemas):
        raise UserError(f"`tools` must be a list of JSON schemas, not {preview(tools)}")
    return [_from_anthropic(schema) if "input_schema" in schema else dict(schema) for schema in schemas]


def tools_of_functions(functions: object) -> Tools | None:
    """BFCL's `function` and OpenAI's older `functions`. BFCL names some of JSON's types as Python does."""
    functions = parsed(functions)
    bare = standard_tools([functions] if isinstance(functions, Mapping) else functions)
    return bare and [{"type": "function", "function": _with_json_types(function_of(one))} for one in bare]


def function_of(tool_or_call: Mapping[str, Any]) -> Any:
    return tool_or_call.get("function") or tool_or_call


def standard_call(call: Any) -> dict[str, Any]:
    call = parsed(call)
    function = function_of(call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UserError(f"a tool call needs a function's `name`, but one is {preview(call)}")
    filled = {key: value for key, value in {**call, **function}.items() if not is_blank(value)}
    # APIs record arguments as a JSON string, which a template would quote a second time.
    given = [parsed(parsed(filled[key])) for key in _ARGUMENT_KEYS if key in filled]
    require(all(one == given[0] for one in given), f"a tool call has two sets of arguments: {preview(call)}")
    if not given and not function.keys() & set(_ARGUMENT_KEYS) and (others := filled.keys() - set(_CALL_KEYS)):
        raise UserError(f"a tool call has {preview(min(map(str, others)))} and no `arguments`; put them there")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    arguments = given[0] if given else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _from_anthropic(tool: Mapping[str, Any]) -> dict[str, Any]:
    described = {key: tool[key] for key in ("name", "description") if key in tool}
    return {"type": "function", "function": {**described, "parameters": parsed(tool["input_schema"])}}


def _with_json_types(schema: Any) -> Any:
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: _PYTHON_TYPES.get(value, value) if key == "type" and isinstance(value, str) else _with_json_types(value)
        for key, value in schema.items()
    }
