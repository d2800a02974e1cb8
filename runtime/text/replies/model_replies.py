"""What is known of one model's replies, and how a request's tools and reasoning settings reach its template."""

import functools
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pallasite.model.errors import RequestError
from pallasite.runtime.text.message_content import Message, check_conversation
from pallasite.runtime.text.prompt_limit import PromptLimit
from pallasite.runtime.text.replies import history, recognition
from pallasite.runtime.text.replies.formats import REASONING_FORMATS, TOOL_FORMATS, ReasoningFormat, ToolFormat
from pallasite.runtime.text.replies.syntax import ExpectedReply, ReplySyntax, Start
from pallasite.runtime.text.replies.tools import ToolUse, read_tools
from pallasite.runtime.text.tokenizer import ChatPrompt, Tokenizer

REASONING_EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
NO_TOOLS = "this model's chat template has no tools; choose a model that calls tools, or set tool_call_parser"
UNKNOWN_FORMAT = (
    "this model's chat template writes tool calls in a format that Pallasite does not recognize; "
    f"set tool_call_parser to one of {', '.join(TOOL_FORMATS)}, or choose another model"
)


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    """As OpenAI's chat has them, and not yet checked."""

    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: Any = True
    reasoning_effort: Any = None
    enable_thinking: bool | None = None
    separate_reasoning: bool = False  # even if none of the others asks for it

    @property
    def asks_to_separate(self) -> bool:
        about_reasoning = self.reasoning_effort is not None or self.enable_thinking is not None
        return bool(self.tools) or about_reasoning or self.separate_reasoning

    def template_variables(self) -> dict[str, Any]:
        variables, thinks = {}, self.enable_thinking
        if self.reasoning_effort is not None:
            if self.reasoning_effort not in REASONING_EFFORTS:
                wanted = f"must be one of {', '.join(REASONING_EFFORTS)}"
                message = f"reasoning_effort is {reprlib.repr(self.reasoning_effort)}, but {wanted}"
                raise RequestError(message, param="reasoning_effort")
            variables["reasoning_effort"] = self.reasoning_effort
            thinks = self.reasoning_effort != "none" if thinks is None else thinks
        # DeepSeek's and Granite's templates call it `thinking`.
        return variables if thinks is None else variables | {"enable_thinking": thinks, "thinking": thinks}


class Chat(NamedTuple):
    prompt: ChatPrompt
    reply: ExpectedReply


class ModelReplies:
    """Each format is recognized when it is first needed, unless an option names it."""

    def __init__(
        self, tokenizer: Tokenizer, tool_call_parser: str = "auto", reasoning_parser: str | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._tool_call_parser = tool_call_parser
        self._reasoning_parser = reasoning_parser

    @functools.cached_property
    def tool_format_name(self) -> str | None:
        if self._tool_call_parser != "auto":
            return self._tool_call_parser
        return recognition.recognize_tool_format(self._tokenizer.template.render, self.habits, self._marker_tokens)

    @functools.cached_property
    def reasoning_format_name(self) -> str | None:
        if self._reasoning_parser not in (None, "auto"):
            return self._reasoning_parser
        sources = "\n".join(self._tokenizer.template.sources.values())
        return recognition.recognize_reasoning_format(sources, self._marker_tokens)

    @functools.cached_property
    def habits(self) -> recognition.TemplateHabits:
        return recognition.study_template(self._tokenizer.template.render)

    def tool_format(self, param: str) -> ToolFormat:
        """Raises an error that blames `param` if the model has none."""
        if self.tool_format_name is None:
            has_tools = self.habits.lists_tools or self.habits.writes_calls
            raise RequestError(UNKNOWN_FORMAT if has_tools else NO_TOOLS, param=param)
        return TOOL_FORMATS[self.tool_format_name]

    def chat(
        self,
        messages: Any,
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
        options: ReplyOptions,
        limit: PromptLimit | None = None,
    ) -> Chat:
        tools = {} if options.tools is None else read_tools(options.tools)
        tool_use = ToolUse.of(tools, options.tool_choice, options.parallel_tool_calls)
        if tools:
            self.tool_format("tools")
        # A model that is shown tools and may call none writes calls all the same.
        shown_tools = [tool.for_template() for tool in tools.values()] if tool_use.tools else []
        variables = options.template_variables() | dict(variables) | ({"tools": shown_tools} if shown_tools else {})

        check_conversation(messages)
        messages = [history.with_reasoning_keys(message) for message in messages]
        render = self._tokenizer.template.render
        if (shown_tools or any(map(history.is_about_tools, messages))) and self.tool_format_name:
            messages = history.with_parsed_calls(messages)
            render = functools.partial(self._render_with_tools, must_list_tools=bool(shown_tools))
        prompt = self._tokenizer.encode_chat(messages, add_generation_prompt, variables, limit, render)

        start = self._start_after(prompt.text, messages[-1], variables.get("continue_final_message"))
        thinking = self._reasoning_format
        by_default = self._reasoning_parser is not None or (thinking is not None and thinking.always_separated)
        is_separated = options.asks_to_separate or by_default
        return Chat(prompt, self._expected(tool_use, start, is_separated))

    def after_text(self, prompt_ending: str) -> ExpectedReply:
        """For a prompt that its caller has templated."""
        return self._expected(ToolUse(), self._start_after(prompt_ending, {}, continued=False), is_separated=False)

    def _expected(self, tool_use: ToolUse, start: Start, is_separated: bool) -> ExpectedReply:
        if not tool_use.tools:
            return ExpectedReply(self._syntax_without_calls, tool_use, start, is_separated)
        format = self.tool_format("tools")
        end_of_turn = self._marker_tokens.get(format.end_of_turn or "")
        stop_token_ids = frozenset(() if end_of_turn is None else [end_of_turn])
        return ExpectedReply(self._syntax_with_calls, tool_use, start, is_separated, stop_token_ids)

    def _render_with_tools(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
        must_list_tools: bool,
    ) -> str:
        format = self.tool_format("tools")
        messages = history.fitted_to_template(messages, format, self.habits)
        if must_list_tools and not self.habits.lists_tools:
            messages = history.with_tool_list(messages, variables["tools"], format)
        return self._tokenizer.template.render(messages, add_generation_prompt, variables)

    def _start_after(self, prompt: str, last_message: Message, continued: Any) -> Start:
        if (thinking := self._reasoning_format) is None:
            return Start.FREE
        opening, ending = thinking.opening.strip(), prompt.rstrip()
        if ending.endswith(opening) or continued in history.REASONING_KEYS:
            return Start.THINKING
        if continued and (begun := history.text_of(last_message).strip()):
            return Start.THINKING if begun.rfind(opening) > begun.rfind(thinking.closing) else Start.ANSWERING
        has_answer_header = bool(thinking.answer_opening) and ending.endswith(thinking.answer_opening)
        has_closed = not thinking.answer_opening and ending.endswith(thinking.closing)
        return Start.ANSWERING if has_answer_header or has_closed else Start.FREE

    @property
    def _reasoning_format(self) -> ReasoningFormat | None:
        return REASONING_FORMATS.get(self.reasoning_format_name or "")

    @functools.cached_property
    def _syntax_with_calls(self) -> ReplySyntax:
        return ReplySyntax.of(self.tool_format("tools"), self._reasoning_format, self._marker_tokens)

    @functools.cached_property
    def _syntax_without_calls(self) -> ReplySyntax:
        return ReplySyntax.of(None, self._reasoning_format, self._marker_tokens)

    @functools.cached_property
    def _marker_tokens(self) -> dict[str, int]:
        """The special tokens, and the added ones in angle brackets. A grammar takes none of these for text."""
        return {
            spelling: token_id
            for spelling, is_special in self._tokenizer.added_tokens().items()
            if (is_special and spelling.strip()) or re.fullmatch("<.+>", spelling)
            if (token_id := self._tokenizer.token_to_id(spelling)) is not None
        }
