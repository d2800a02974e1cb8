"""An OpenAI-compatible server as a benchmark's target. Each request streams on a thread of its own."""

import json
import math
import queue
import random
import ssl
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import httpx

from pallasite.bench.load import Trace
from pallasite.bench.workloads import Job, drawn_job
from pallasite.model.errors import OptionError

CHAT, COMPLETIONS = "/chat/completions", "/completions"
TIMEOUT = httpx.Timeout(600, connect=10)
# Common words of one length, so that any tokenizer spends about as many tokens on each.
WORDS = ("the", "and", "for", "you", "not", "are", "all", "new", "was", "can", "has", "but", "our", "one", "out", "use")
PROBE_WORDS = (8, 40)


class HttpCall(NamedTuple):
    path: str
    body: dict[str, Any]
    input_tokens: int  # a guess, for a server that reports no usage


class ServerError(Exception):
    """The server refused a request, or answered in a way that no OpenAI client could read."""


class UrlTarget:
    def __init__(self, url: str, model: str | None = None, api_key: str | None = None) -> None:
        base, self._path_for_text = _split(url)
        self.url = str(base.copy_with(userinfo=b"", query=None))  # reports leave secrets out
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise OptionError("the API key has characters that a header cannot hold; copy it again")
        self._client = httpx.Client(
            base_url=base.copy_with(query=None),
            params=base.params,
            headers={"Authorization": f"Bearer {api_key.strip()}"} if api_key else {},
            timeout=TIMEOUT,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # no proxy: requests go to this URL and nowhere else
            verify=ssl.create_default_context(),
        )
        self._ended: queue.SimpleQueue[Trace] = queue.SimpleQueue()
        self._cancelled, self._draws = threading.Event(), random.Random()
        self._takes_ignore_eos = True
        self._fixed_tokens, self._tokens_a_word = 0.0, 1.0
        self.model = model or self._first_model()

    def warm_up(self, like: Job) -> None:
        """Learn whether the server takes `ignore_eos`, and how many tokens it makes of our words."""
        path = self._call(like, []).path
        few = self._probe(path, PROBE_WORDS[0])
        if few.error and "ignore_eos" in few.error:
            self._takes_ignore_eos = False
            warnings.warn("the server refuses ignore_eos, so answers may be shorter than asked", stacklevel=1)
            few = self._probe(path, PROBE_WORDS[0])
        many = few if few.error else self._probe(path, PROBE_WORDS[1])
        if many.error:
            raise OptionError(f"{self.url} failed a first request ({many.error}); check the URL, model and API key")
        self._tokens_a_word = max((many.input_tokens - few.input_tokens) / (PROBE_WORDS[1] - PROBE_WORDS[0]), 1)
        self._fixed_tokens = few.input_tokens - PROBE_WORDS[0] * self._tokens_a_word

    def close(self) -> None:
        self._client.close()

    def now(self) -> float:
        return time.perf_counter()

    def prepare(self, jobs: Sequence[Job]) -> list[HttpCall]:
        """A server's cache cannot be emptied, so random prompts are drawn anew, and others get this run's own start."""
        tag = self._draws.choices(range(10), k=6)
        return [self._call(job, tag) for job in jobs]

    def start(self, traces: Sequence[Trace]) -> None:
        for trace in traces:
            threading.Thread(target=self._send, args=(trace, self._ended, self._cancelled), daemon=True).start()

    def wait(self, until: float) -> list[Trace]:
        try:
            return [self._ended.get(timeout=None if until == math.inf else max(until - self.now(), 0))]
        except queue.Empty:
            return []

    def cancel(self) -> None:
        self._cancelled.set()
        self._ended, self._cancelled = queue.SimpleQueue(), threading.Event()

    def _first_model(self) -> str:
        try:
            return str(_checked(self._client.get("/models")).json()["data"][0]["id"])
        except (httpx.HTTPError, ServerError, ValueError, LookupError, TypeError) as error:
            raise OptionError(f"{self.url} lists no model ({_reason(error)}); check the URL, or name one") from None

    def _probe(self, path: str, words: int) -> Trace:
        self.start([Trace(self._call(drawn_job(words, 2), [], path))])
        return self.wait(math.inf)[0]

    def _call(self, job: Job, tag: list[int], path: str | None = None) -> HttpCall:
        opening, path, guess = "".join(map(str, tag)) + " ", path or self._path_for_text, 0
        prompt: Any
        match job.prompt:
            case int(guess):
                words = max(round((guess - self._fixed_tokens) / self._tokens_a_word), 1)
                prompt = " ".join(self._draws.choices(WORDS, k=words))
            case str(text):
                prompt = opening + text
            case [int(), *_]:
                prompt, path, guess = [*tag, *job.prompt], COMPLETIONS, len(tag) + len(job.prompt)
            case [first, *others]:
                prompt, path = [_opened(first, opening), *others], CHAT
        if path == CHAT and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        settings = {key: value for key, value in job.settings.items() if key != "ignore_eos" or self._takes_ignore_eos}
        body = {"model": self.model, "messages" if path == CHAT else "prompt": prompt, **settings}
        return HttpCall(path, body | {"stream": True, "stream_options": {"include_usage": True}}, guess)

    def _send(self, trace: Trace, ended: queue.SimpleQueue[Trace], cancelled: threading.Event) -> None:
        try:
            with self._client.stream("POST", trace.request.path, json=trace.request.body) as response:
                self._read(_checked(response), trace, cancelled)
        except Exception as error:  # whatever a server does, the run must hear that this request ended
            trace.error, trace.end = _reason(error), self.now()
        ended.put(trace)

    def _read(self, response: httpx.Response, trace: Trace, cancelled: threading.Event) -> None:
        usage, finished = None, False
        for line in _lines(response):
            now, data = self.now(), line.removeprefix(b"data:").strip()
            if data == b"[DONE]" or cancelled.is_set():
                finished = True
                break
            if line.startswith(b"data:") and data:
                chunk = json.loads(data)
                if chunk.get("error"):
                    raise ServerError(_message(chunk))
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or ():
                    trace.token_times += [now] * _has_token(choice)
                    trace.end, finished = now, finished or bool(choice.get("finish_reason"))
        if not (finished and trace.end):
            raise ServerError("the stream was cut short" if trace.end else "the answer is not a stream of completions")
        trace.token_times = trace.token_times or [trace.end]
        if usage:
            trace.input_tokens, trace.output_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
            trace.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
        else:
            warnings.warn("the server reports no usage, so each chunk counts as one token", stacklevel=1)
            trace.input_tokens, trace.output_tokens = trace.request.input_tokens, len(trace.token_times)


def _split(url: str) -> tuple[httpx.URL, str]:
    """The API's base, and the endpoint that plain text goes to."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise OptionError("the URL must begin with http:// or https:// and a host, as http://localhost:8000/v1 does")
    path = parsed.path.rstrip("/")
    endpoint = CHAT if path.endswith(CHAT) else COMPLETIONS
    return parsed.copy_with(path=path.removesuffix(endpoint) if path else "/v1"), endpoint


def _opened(message: Any, opening: str) -> dict[str, Any]:
    content = message.get("content") or ""
    marked = opening + content if isinstance(content, str) else [{"type": "text", "text": opening}, *content]
    return {**message, "content": marked}


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """httpx's own lines also end at characters such as U+2028, which JSON may hold unescaped."""
    rest = b""
    for data in response.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        yield from lines
    yield rest


def _has_token(choice: dict[str, Any]) -> bool:
    """A token may have no text, but a chunk that only names the role or ends the answer has no token."""
    delta = choice.get("delta") or {}
    said = choice.get("text") or any(value for key, value in delta.items() if key != "role")
    return bool(said or not (delta.get("role") or choice.get("finish_reason")))


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    try:
        message = _message(json.loads(response.read()))
    except (ValueError, AttributeError):
        message = response.reason_phrase
    raise ServerError(f"HTTP {response.status_code}: {message}")


def _message(body: dict[str, Any]) -> str:
    error = body.get("error") or body
    return str(error.get("message") or error if isinstance(error, dict) else error)


def _reason(error: Exception) -> str:
    """A server's words must not be able to drive the terminal."""
    text = str(error) if isinstance(error, ServerError) else f"{type(error).__name__}: {error}"
    return "".join(character if character.isprintable() else " " for character in text[:300])
