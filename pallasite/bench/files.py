"""A user's own workload, from any file that `pallasite batch` reads."""

import itertools
import warnings
from pathlib import Path
from typing import Any

from pallasite.batch.entries import Entry, as_meant
from pallasite.batch.errors import BatchError
from pallasite.batch.source import open_source
from pallasite.bench.settings import MOST_REQUESTS
from pallasite.bench.workloads import MIXES, Job, Workload
from pallasite.model.errors import OptionError, RequestError
from pallasite.runtime.config.sampling_params import SamplingParams

SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty")
APPLIED = (*SAMPLING, "repetition_penalty", "max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos")
SHAPING = ("response_format", "structured_outputs", "tools", "chat_template_kwargs")
IGNORED = ("n", "logprobs", "prompt_logprobs", "logit_bias", "bad_words", "allowed_token_ids", *SHAPING)


def read_workload(path: Path, max_tokens: int, count: int | None = None) -> Workload:
    """Its first `count` requests, or all. `max_tokens` is for those that have none."""
    if not path.exists():
        raise OptionError(f"workload is {str(path)!r}, which is neither a file nor one of {', '.join(MIXES)} and all")
    try:
        with open_source(path) as source:
            entries = list(itertools.islice(source, count or MOST_REQUESTS + 1))
    except BatchError as error:  # there are no --template and --format here
        cause, _, advice = str(error).partition("; ")
        if "--format" in advice:
            advice = "call the prompts' column or field prompt, and give the file the suffix of its format"
        raise OptionError(f"{cause}; {advice}") from None
    if not entries:
        raise OptionError(f"{path} has no prompts; write one on each line")
    if len(entries) > MOST_REQUESTS:
        raise OptionError(f"{path} has over {MOST_REQUESTS:,} requests; set num_requests to take its first ones")
    if count and len(entries) < count:  # a prompt sent twice would be found in the prefix cache
        raise OptionError(f"num_requests is {count:,}, but {path} has {len(entries):,}; lower it")
    if ignored := [name for name in IGNORED if any(_fields(entry).get(name) for entry in entries)]:
        warnings.warn(f"a benchmark leaves out these settings of {path}: {', '.join(ignored)}", stacklevel=1)
    jobs = [_job(entry, max_tokens, f"line {entry.line:,} of {path}") for entry in entries]
    return Workload(path.name, lambda count: jobs[:count], len(jobs))


def _job(entry: Entry, max_tokens: int, name: str) -> Job:
    fields = _fields(entry)
    settings: dict[str, Any] = {"max_tokens": max_tokens} | {key: fields[key] for key in APPLIED if key in fields}
    try:
        if entry.problem:
            raise RequestError(entry.problem)
        SamplingParams(**settings)
        return Job(_prompt(fields), settings, name)
    except RequestError as error:
        raise RequestError(f"{name}: {error}") from None


def _fields(entry: Entry) -> dict[str, Any]:
    """An OpenAI batch request has them in its body."""
    body = entry.fields.get("body")
    return as_meant(body) if isinstance(body, dict) and "url" in entry.fields else entry.asked()


def _prompt(fields: dict[str, Any]) -> Any:
    match fields:
        case {"messages": [_, *_] as messages} if all(map(_is_message, messages)):
            return messages
        case {"prompt_token_ids": [_, *_] as ids} | {"prompt": [_, *_] as ids} if all(type(id) is int for id in ids):
            return ids
        case {"prompt": str(text)} if text:
            return text
    raise RequestError("it needs a prompt (one string), messages (a list of them) or prompt_token_ids (a list)")


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("content"), str | list | None)
