"""The tools that a request offers, and the calls that a model makes of them."""

import json
import re
import reprlib
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pallasite.model.errors import RequestError

MAX_TOOLS = 512
MAX_TOOLS_LENGTH = 1_000_000
NAME_CHARACTERS = r"[A-Za-z0-9_.:/-]"
TOOL_EXAMPLE = "{'type': 'function', 'function': {'name': ..., 'parameters': {...}}}"


@dataclass(frozen=True)
class FunctionCall:
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """It has the shape of OpenAI's."""

    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}", compare=False)
    type: str = "function"
    function: FunctionCall


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool = False
    definition: Mapping[str, Any] = field(default_factory=dict)  # the function, as the caller gave it

    def for_template(self) -> dict[str, Any]:
        """Some templates fail on a tool without a description or parameters."""
        function = {"name": self.name, "description": "", **self.definition, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolUse:
    """What a reply may call, and whether it must."""

    tools: Mapping[str, Tool] = field(default_factory=dict)  # by name
    required: bool = False
    parallel: bool = True

    @staticmethod
    def of(tools: Mapping[str, Tool], tool_choice: Any, parallel: Any) -> "ToolUse":
        if not isinstance(parallel, bool):
            message = f"parallel_tool_calls is {reprlib.repr(parallel)}, but must be True or False"
            raise RequestError(message, param="parallel_tool_calls")
        match tool_choice:
            case "none":
                return ToolUse()
            case None | "auto":
                return ToolUse(tools, parallel=parallel)
            case "required" if tools:
                return ToolUse(tools, required=True, parallel=parallel)
            case {"type": "function", "function": {"name": str(name)}} if name in tools:
                return ToolUse({name: tools[name]}, required=True, parallel=False)
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*listed]}}:
                allowed = {name: tools[name] for each in listed for name in ToolUse._named(tools, each)}
                return ToolUse.of(allowed, mode, parallel)
            case "required":
                problem = "is 'required', but there are no tools; add some"
            case {"type": "function", "function": {"name": str(name)}}:
                problem = f"names {reprlib.repr(name)}, which is not among the tools; add it, or name another"
            case _:
                forms = "'none', 'auto', 'required' or {'type': 'function', 'function': {'name': ...}}"
                problem = f"is {reprlib.repr(tool_choice)}, but must be {forms}"
        raise RequestError(f"tool_choice {problem}", param="tool_choice")

    @staticmethod
    def _named(tools: Mapping[str, Tool], choice: Any) -> Mapping[str, Tool]:
        return ToolUse.of(tools, choice if isinstance(choice, Mapping) else [choice], parallel=False).tools

    @property
    def needs_grammar(self) -> bool:
        return bool(self.tools) and (self.required or not self.parallel or any(t.strict for t in self.tools.values()))


def read_tools(definitions: Any) -> dict[str, Tool]:
    """Check tools in OpenAI's form. The result shares nothing with them."""
    if not isinstance(definitions, list | tuple):
        raise _refusal(f"tools is {reprlib.repr(definitions)}, but must be a list of {TOOL_EXAMPLE}")
    if len(definitions) > MAX_TOOLS:
        raise _refusal(f"there are {len(definitions):,} tools; offer at most {MAX_TOOLS}")
    try:
        text = json.dumps(definitions, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise _refusal(f"tools is not plain JSON ({error}); give a list of {TOOL_EXAMPLE}") from None
    if len(text) > MAX_TOOLS_LENGTH:
        raise _refusal(f"tools has {len(text):,} characters; keep it to {MAX_TOOLS_LENGTH:,}")
    tools: dict[str, Tool] = {}
    for index, definition in enumerate(json.loads(text)):
        tool = _read_tool(definition, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise _refusal(f"two tools are named {tool.name!r}; rename one")
    return tools


def _read_tool(definition: Any, place: str) -> Tool:
    match definition:
        case {"type": "function", "function": {"name": str(name)} as function}:
            given = {key: value for key, value in function.items() if value is not None}
        case {"type": kind} if kind != "function":
            raise _refusal(f"{place} has the type {reprlib.repr(kind)}, but only functions are supported")
        case _:
            raise _refusal(f"{place} is {reprlib.repr(definition)}, but must look like {TOOL_EXAMPLE}")
    if not re.fullmatch(NAME_CHARACTERS + "{1,128}", name):
        raise _refusal(f"{place} is named {reprlib.repr(name)}; use 1 to 128 letters, digits and any of _ - . : /")
    for key, kind, wanted in (
        ("description", str, "a string"),
        ("parameters", dict, "a JSON schema"),
        ("strict", bool, "true or false"),
    ):
        if key in given and not isinstance(given[key], kind):
            raise _refusal(f"{place}.function.{key} is {reprlib.repr(given[key])}, but must be {wanted}")
    parameters = given.get("parameters") or {"type": "object", "properties": {}}
    if parameters.get("type", "object") != "object":
        raise _refusal(f"{place}.function.parameters has the type {reprlib.repr(parameters['type'])}; make it 'object'")
    return Tool(name, parameters, given.get("strict", False), given)


def _refusal(message: str) -> RequestError:
    return RequestError(message, param="tools")
