"""`pallasite generate` and `pallasite chat`: text goes to standard output, everything else to standard error."""

import contextlib
import dataclasses
import sys
import time
from typing import Annotated, Any

import typer

import pallasite
from pallasite.cli.flags import AdapterFlag, ModelArgument
from pallasite.model.errors import RequestError
from pallasite.runtime.config.lora_request import LoRARequest
from pallasite.runtime.config.options import DEFAULT_MODEL, EngineOptions
from pallasite.runtime.config.sampling_params import SamplingParams

SystemFlag = Annotated[str | None, typer.Option(help="A system message to begin the conversation.")]
# A model's text must not be able to drive the terminal.
WITHOUT_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - set(b"\n\t"))


def generate(
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read it from standard input.", show_default=False)],
    model: ModelArgument = DEFAULT_MODEL,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    system: SystemFlag = None,
    adapter: AdapterFlag = None,
    *,
    sampling: SamplingParams,
    options: EngineOptions,
) -> None:
    """Answer one prompt."""
    text = _read_standard_input() if prompt == "-" else prompt
    llm, lora_request = _load(model, options, adapter)
    with llm:
        templated = llm.get_tokenizer().has_chat_template and not raw
        if system and not templated:
            raise RequestError("--system needs a chat template; leave out --raw, and choose an instruct model")
        asked = [*_opening(system), {"role": "user", "content": text}] if templated else text
        _print_answer(llm, asked, sampling, lora_request)


def chat(
    model: ModelArgument = DEFAULT_MODEL,
    system: SystemFlag = None,
    adapter: AdapterFlag = None,
    *,
    sampling: SamplingParams,
    options: EngineOptions,
) -> None:
    """Talk with a model. Ctrl-C cuts an answer short, /clear starts over, and /exit or Ctrl-D ends."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() line editing)
    llm, lora_request = _load(model, options, adapter)
    with llm:
        if not llm.get_tokenizer().has_chat_template:
            raise RequestError(f"{model} has no chat template; use `pallasite generate`, or choose an instruct model")
        messages = _opening(system)
        while (line := _ask()) != "/exit":
            if line == "/clear":
                messages = _opening(system)
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    answer = _print_answer(llm, asked, sampling, lora_request, interruptible=True)
                    messages = [*asked, {"role": "assistant", "content": answer}]
                except RequestError as error:
                    print(f"error: {error} (/clear starts over)", file=sys.stderr)


def _load(model: str, options: EngineOptions, adapter: str | None) -> tuple["pallasite.LLM", LoRARequest | None]:
    from pallasite.lora.preloading import preload  # it imports JAX

    lora_request = None if adapter is None else LoRARequest(adapter, 1, adapter)
    if lora_request:
        options = preload(model, options, [lora_request]).options
    return pallasite.LLM(model, **dataclasses.asdict(options)), lora_request


def _opening(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def _ask() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/exit"


def _read_standard_input() -> str:
    data = sys.stdin.buffer.read()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(f"standard input is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
    return text.replace("\r\n", "\n")


def _print_answer(
    llm: "pallasite.LLM",
    prompt: Any,
    sampling: SamplingParams,
    lora_request: LoRARequest | None,
    interruptible: bool = False,
) -> str:
    start, first, answer, tokens = time.perf_counter(), 0.0, "", 0
    with contextlib.suppress(*[KeyboardInterrupt] * interruptible):
        for piece in llm.stream(prompt, sampling, lora_request=lora_request):
            first = first or time.perf_counter()
            answer, tokens = answer + piece.text, tokens + len(piece.token_ids)
            print(piece.text.translate(WITHOUT_CONTROLS) if sys.stdout.isatty() else piece.text, end="", flush=True)
    print(flush=True)
    if tokens:
        rate = f", then {(tokens - 1) / (time.perf_counter() - first):.1f} tokens/s" if tokens > 1 else ""
        print(f"[{tokens} tokens: the first in {first - start:.2f} s{rate}]", file=sys.stderr)
    return answer
