"""How a job turns each entry into engine requests, and those into its record."""

import dataclasses
import functools
import hashlib
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from pallasite.batch import records
from pallasite.batch.entries import Entry
from pallasite.batch.records import Record
from pallasite.model.errors import OptionError, RequestError
from pallasite.protocol import EMBEDDINGS_URL, RESPONSES_URL, ApiError, prepare
from pallasite.protocol.bodies import CompletionBody, Sampling
from pallasite.protocol.settings import completion_params
from pallasite.runtime.config.sampling_params import NO_SEED, SamplingParams
from pallasite.runtime.config.structured_params import StructuredOutputsParams
from pallasite.runtime.requests.prompts import Prompt, PromptReader
from pallasite.runtime.requests.request import Request
from pallasite.runtime.text.replies.model_replies import REASONING_EFFORTS, ReplyOptions

if TYPE_CHECKING:
    from pallasite.model.adapters.fitted import FittedAdapter
    from pallasite.runtime.engine import Engine

# Arrays and functions fit no record.
EXPERIMENTS = frozenset({"hidden_states", "steering", "patches", "logits_processor"})
SETTINGS = frozenset(field.name for field in dataclasses.fields(SamplingParams)) - EXPERIMENTS - {"detokenize"}
AS_OVER_HTTP = frozenset({"logit_bias", "structured_outputs", "response_format"})  # JSON spells these its own way
BODY_DEFAULTS = frozenset({*Sampling.model_fields, "max_tokens"})


class Work(NamedTuple):
    requests: list[Request]
    record: Callable[[], Record]  # once they have finished


@dataclass(frozen=True)
class Instructions:
    """The same for every entry. It travels to Ray's replicas."""

    dialect: str
    sampling: SamplingParams  # for what an entry leaves unset
    seed: int | None = None
    chat: bool = False
    system: str | None = None
    model_names: tuple[str, ...] = ()
    adapter: "FittedAdapter | None" = None

    def __post_init__(self) -> None:
        if not isinstance(self.sampling, SamplingParams):
            raise OptionError(f"sampling_params is {reprlib.repr(self.sampling)}, but must be one SamplingParams")
        if asked := [name for name in EXPERIMENTS if getattr(self.sampling, name) is not None]:
            raise OptionError(f"a batch job cannot record or resume {min(asked)}; use LLM.generate for it")
        if not self.sampling.detokenize:
            raise OptionError("a batch job records text; leave out detokenize, or use LLM.generate")
        if not isinstance(self.chat, bool) or not isinstance(self.system, str | None):
            raise OptionError(f"chat is True or False and system a string, not {self.chat!r} and {self.system!r}")
        if self.dialect == "openai" and (unused := self.settings.keys() - BODY_DEFAULTS):
            raise OptionError(f"{min(unused)} does not apply to OpenAI batch requests; say it in each line's body")

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """Those that are not at their default, as JSON has them."""
        return changed(self.sampling) | {name: value for name in ("chat", "system") if (value := getattr(self, name))}

    def check_model(self, engine: "Engine") -> None:
        """A mistake in the job's own settings would fail every line."""
        if self.adapter:
            engine.adapters.check(self.adapter)
        if self.dialect == "openai" and not engine.blueprint.has_head:  # its lines ask for embeddings
            return
        params = dataclasses.replace(self.sampling, n=1, seed=0)
        engine.make_request(
            {"prompt_token_ids": [0]}, params, "even the shortest prompt", stop_at_context=self.dialect == "simple"
        )
        if (self.chat or self.system) and not engine.tokenizer.has_chat_template:
            raise OptionError("--chat and --system need a chat template; leave them out, or choose an instruct model")

    def work(self, engine: "Engine", entry: Entry) -> Work:
        try:
            if entry.problem:
                raise RequestError(entry.problem)
            return self._openai(engine, entry) if self.dialect == "openai" else self._simple(engine, entry)
        except (RequestError, ApiError) as error:
            refused = records.error_record(entry, self.dialect, ApiError.of(error))
            return Work([], lambda: refused)

    def _simple(self, engine: "Engine", entry: Entry) -> Work:
        fields = entry.asked()
        own = {name: fields[name] for name in fields.keys() & SETTINGS - AS_OVER_HTTP}
        if spelled := {name: fields[name] for name in fields.keys() & AS_OVER_HTTP}:
            read = completion_params(CompletionBody.read({"prompt": "", **spelled}))
            own |= {name: value for name in AS_OVER_HTTP if (value := getattr(read, name, None))}
        if own.get("seed", NO_SEED) == NO_SEED:
            own["seed"] = self._seed_of(entry)
        params = dataclasses.replace(self.sampling, **own)
        must_fit = params.truncate_prompt_tokens is None
        if entry.prompt_parts and not (self.chat or self.system):
            prompt = engine.prompts.filled(entry.prompt_parts, must_fit)
        else:
            prompt = self._prompt(engine.prompts, fields, must_fit)
        request = engine.make_request(prompt, params, stop_at_context=True, adapter=self.adapter)
        shape = params.structured_outputs
        return self._once_finished(entry, [request], lambda: records.simple_record(entry, request.output(), shape))

    def _openai(self, engine: "Engine", entry: Entry) -> Work:
        fields, body = entry.fields, entry.fields.get("body")
        if not isinstance(fields.get("custom_id"), str | int) or not isinstance(body, dict) or "url" not in fields:
            raise RequestError("this is a file of OpenAI batch requests, so the line needs custom_id, url and body")
        if str(method := fields.get("method") or "POST").upper() != "POST":
            raise ApiError(f"method is {reprlib.repr(method)}, but must be POST", param="method")
        if body.get("seed") == NO_SEED:
            body = body | {"seed": None}
        defaults = self._body_defaults(entry, fields["url"])
        body = body | {name: value for name, value in defaults.items() if body.get(name) is None}
        adapters = dict.fromkeys(self.model_names, self.adapter) if self.adapter else {}
        call = prepare(engine, fields["url"], body, self.model_names, adapters)
        return self._once_finished(entry, call.requests, lambda: records.openai_record(entry, call.response()))

    def _body_defaults(self, entry: Entry, url: Any) -> dict[str, Any]:
        if url == EMBEDDINGS_URL:  # nothing is sampled
            return {"truncate_prompt_tokens": self.sampling.truncate_prompt_tokens}
        defaults = self.settings | {"seed": self._seed_of(entry)}
        if url == RESPONSES_URL:
            defaults["max_output_tokens"] = defaults.pop("max_tokens", None)
        return defaults

    def _once_finished(self, entry: Entry, requests: list[Request], success: Callable[[], Record]) -> Work:
        def record() -> Record:
            try:
                for request in requests:
                    request.raise_if_failed()
            except (RequestError, FloatingPointError) as error:  # any other is no fault of this line, and stops the job
                return records.error_record(entry, self.dialect, ApiError.of(error))
            return success()

        return Work(requests, record)

    def _prompt(self, reader: PromptReader, fields: Mapping[str, Any], must_fit: bool) -> Prompt:
        variables = fields.get("chat_template_kwargs")
        if isinstance(thinking := fields.get("enable_thinking"), bool) and isinstance(variables, Mapping | None):
            variables = {"enable_thinking": thinking, **(variables or {})}
        chat = functools.partial(reader.chat, variables=variables, must_fit=must_fit, reply=_reply_options(fields))
        opening = [{"role": "system", "content": self.system}] if self.system else []
        match fields:
            case {"messages": _} if "prompt" in fields or "prompt_token_ids" in fields:
                raise RequestError("the line has both messages and a prompt; keep one, or rename the other")
            case {"messages": [{"role": "system"}, *_] as messages}:
                return chat(messages)
            case {"messages": [_, *_] as messages}:
                return chat([*opening, *messages])
            case {"prompt_token_ids": list(ids)}:
                return {"prompt_token_ids": ids}
            case {"prompt": str(text)} if self.chat or self.system:
                return chat([*opening, {"role": "user", "content": text}])
            case {"prompt": str(text)}:
                return text
        raise RequestError("the line needs a prompt (a string), messages (a list of them) or prompt_token_ids (a list)")

    def _seed_of(self, entry: Entry) -> int | None:
        """From the entry's place alone, so that it does not matter which run or replica answers it."""
        if self.sampling.has_seed or self.seed is None:
            return self.sampling.seed
        return int.from_bytes(hashlib.sha256(f"{self.seed} {entry.index}".encode()).digest()[:8]) >> 1


def changed(settings: Any) -> dict[str, Any]:
    """The fields of a dataclass that are not at their default, as JSON has them."""
    pairs = ((field, getattr(settings, field.name)) for field in dataclasses.fields(settings))
    return {field.name: _plain(value) for field, value in pairs if value != field.default}


def _plain(value: Any) -> Any:
    match value:
        case StructuredOutputsParams() if value.json is not None:
            return {"json": value.schema_text()} | ({"strict": True} if value.strict else {})
        case StructuredOutputsParams():
            return changed(value)
        case Mapping():
            return {str(key): _plain(each) for key, each in value.items()}
        case list() | tuple():
            return list(map(_plain, value))
        case set() | frozenset():
            return sorted(map(_plain, value))
    return value.item() if hasattr(value, "item") else value  # NumPy's numbers


def _reply_options(fields: Mapping[str, Any]) -> ReplyOptions:
    """A field with one of these names and another kind of value is the caller's own data, which passes through."""
    effort = fields.get("reasoning_effort") if fields.get("reasoning_effort") in REASONING_EFFORTS else None
    match fields:
        case {"tools": [{"type": "function"}, *_] as tools}:
            parallel = fields.get("parallel_tool_calls")
            return ReplyOptions(
                tools=tools,
                tool_choice=fields.get("tool_choice"),
                parallel_tool_calls=True if parallel is None else parallel,
                reasoning_effort=effort,
            )
    return ReplyOptions(reasoning_effort=effort)
