"""How each family of models writes its reasoning and its tool calls. The names are those of vLLM's parsers.

The reader, the writer and the grammar all work from these descriptions. In a pattern, `$name`, `$id` and `$arguments`
stand for the parts of a call, and `$json` for a JSON object that holds the name and the arguments. The writer and the
grammar keep a pattern's whitespace exactly, and the reader accepts any.
"""

# ruff: noqa: RUF001  (the bars in DeepSeek's markers are full-width ones)

import functools
import re
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class JsonArguments:
    """`{"city": "Oslo", "days": 3}`"""


@dataclass(frozen=True)
class PythonArguments:
    """`city="Oslo", days=3`"""


@dataclass(frozen=True)
class QuotedArguments:
    """`{city:"Oslo",days:3}`: sorted bare keys, and strings without escapes between a special kind of quote."""

    quote: str


@dataclass(frozen=True)
class TaggedArguments:
    """Each `$key` and `$value` between tags. A string is written as it is, so only the schema tells its type."""

    pair: str
    string_pair: str | None = None  # if the tags do say that a value is a string


Arguments = JsonArguments | PythonArguments | QuotedArguments | TaggedArguments


@dataclass(frozen=True)
class CallSyntax:
    """A run of calls is `opening`, then each `call` with a `separator` between, then `closing`."""

    call: str
    _: KW_ONLY
    arguments: Arguments = JsonArguments()
    arguments_key: str = "arguments"  # in `$json`
    opening: str = ""
    separator: str = ""
    closing: str = ""
    begins_message: bool = False  # the same text after other content is no call
    repeats: bool = True  # False if a call ends the turn


@dataclass(frozen=True)
class ToolFormat:
    syntaxes: tuple[CallSyntax, ...]  # all that the models write, with the templates' own first
    _: KW_ONLY
    end_of_turn: str | None = None  # the token with which a model waits for the results, if not its usual end token
    id_length: int | None = None  # if the templates take only ids of this many letters and digits


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    _: KW_ONLY
    always_separated: bool = False  # if the text with its markers skipped would make no sense
    # Models that write a reply as several messages, each on a channel, have headers between the parts.
    next_message: str = ""
    answer_opening: str = ""
    other_headers: tuple[str, ...] = ()


def _harmony(header: str) -> CallSyntax:
    return CallSyntax(header + "<|message|>$arguments", begins_message=True, repeats=False)


def _deepseek(call: str, separator: str) -> ToolFormat:
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return ToolFormat(
        (CallSyntax(call, opening="<｜tool▁calls▁begin｜>", separator=separator, closing="<｜tool▁calls▁end｜>"),)
    )


def _deepseek_markup(tag: str) -> ToolFormat:
    pair = '<｜DSML｜parameter name="$key" string="{}">$value</｜DSML｜parameter>\n'
    syntax = CallSyntax(
        '<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>\n',
        arguments=TaggedArguments(pair.format("false"), string_pair=pair.format("true")),
        opening=f"<｜DSML｜{tag}>\n",
        closing=f"</｜DSML｜{tag}>",
    )
    return ToolFormat((syntax,))


def _glm(gap: str) -> ToolFormat:
    pair = f"<arg_key>$key</arg_key>{gap}<arg_value>$value</arg_value>{gap}"
    syntax = CallSyntax(f"<tool_call>$name{gap}$arguments</tool_call>", arguments=TaggedArguments(pair), separator=gap)
    return ToolFormat((syntax,), end_of_turn="<|observation|>")


_HERMES = CallSyntax("<tool_call>\n$json\n</tool_call>", separator="\n")
_QWEN_XML = CallSyntax(
    "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
    arguments=TaggedArguments("<parameter=$key>\n$value\n</parameter>\n"),
    separator="\n",
)
_LLAMA = (
    CallSyntax("$json", arguments_key="parameters", separator="; ", begins_message=True),
    CallSyntax("$json", arguments_key="parameters", separator="; ", opening="<|python_tag|>"),
)
_MISTRAL_LIST = CallSyntax("$json", opening="[TOOL_CALLS][", separator=", ", closing="]")
_MISTRAL = CallSyntax("[TOOL_CALLS]$name[ARGS]$arguments")
_MISTRAL_WITH_ID = CallSyntax("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments")
_HARMONY = (
    _harmony(" to=functions.$name<|channel|>commentary json"),
    _harmony(" to=functions.$name<|channel|>commentary <|constrain|>json"),
    _harmony("<|channel|>commentary to=functions.$name <|constrain|>json"),
    _harmony("<|channel|>commentary to=functions.$name json"),
    _harmony("<|channel|>commentary to=functions.$name"),
    _harmony("<|channel|>analysis to=functions.$name <|constrain|>json"),
)
_GEMMA = CallSyntax("<|tool_call>call:$name$arguments<tool_call|>", arguments=QuotedArguments('<|"|>'))
_LFM = CallSyntax(
    "$name($arguments)",
    arguments=PythonArguments(),
    opening="<|tool_call_start|>[",
    separator=", ",
    closing="]<|tool_call_end|>",
)

TOOL_FORMATS = {
    "hermes": ToolFormat((_HERMES,)),
    "granite": ToolFormat((CallSyntax("$json", opening="<|tool_call|>[", separator=", ", closing="]"),)),
    "qwen3_xml": ToolFormat((_QWEN_XML,)),
    "llama3_json": ToolFormat(_LLAMA, end_of_turn="<|eom_id|>"),
    "mistral": ToolFormat((_MISTRAL,), id_length=9),
    "mistral_v11": ToolFormat((_MISTRAL_WITH_ID, _MISTRAL), id_length=9),
    "mistral_v3": ToolFormat((_MISTRAL_LIST,), id_length=9),
    "openai": ToolFormat(_HARMONY, end_of_turn="<|call|>"),
    "gemma4": ToolFormat((_GEMMA,), end_of_turn="<|tool_response>"),
    "glm45": _glm(gap="\n"),
    "glm47": _glm(gap=""),
    "lfm2": ToolFormat((_LFM,)),
    "deepseek_v3": _deepseek("function<｜tool▁sep｜>$name\n```json\n$arguments\n```", separator="\n"),
    "deepseek_v31": _deepseek("$name<｜tool▁sep｜>$arguments", separator=""),
    "deepseek_v32": _deepseek_markup("function_calls"),
    "deepseek_v4": _deepseek_markup("tool_calls"),
}

REASONING_FORMATS = {
    "openai_gptoss": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        always_separated=True,
        next_message="<|start|>assistant",
        answer_opening="<|channel|>final<|message|>",
        other_headers=("<|end|>", "<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
    ),
    "gemma4": ReasoningFormat("<|channel>thought\n", "<channel|>", always_separated=True),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "think": ReasoningFormat("<think>", "</think>"),
}


@functools.cache
def parts_of(pattern: str) -> tuple[str, ...]:
    """Its placeholders and the texts between them, in order."""
    return tuple(filter(None, re.split(r"(\$[a-z]+)", pattern)))


class PairTags(NamedTuple):
    before_key: str
    before_value: str
    after_value: str

    @staticmethod
    def of(pair: str) -> "PairTags":
        return PairTags(*parts_of(pair)[::2])
