"""The front door for scripts and notebooks."""

import dataclasses
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from flax import nnx
from jaxtyping import Float32

from pallasite.model.errors import OptionError, PallasiteError, RequestError
from pallasite.model.loaded import Model
from pallasite.model.training.language_model import LanguageModel
from pallasite.model.training.updates import NewTensors
from pallasite.progress import progress_bar
from pallasite.runtime.admission import Prompt
from pallasite.runtime.beam_search import BeamSearch, run_searches
from pallasite.runtime.chat_template import Message
from pallasite.runtime.engine import Engine
from pallasite.runtime.execution import forks
from pallasite.runtime.options import DEFAULT_MODEL, EngineOptions
from pallasite.runtime.outputs import BeamSearchOutput, CompletionOutput, RequestOutput
from pallasite.runtime.request import Reader, Request
from pallasite.runtime.sampling_params import BeamSearchParams, SamplingParams
from pallasite.runtime.tokenizer import Tokenizer

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model, loaded by hub id or from a folder. docs/reference.md lists the options."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise OptionError(f"model is {model!r}, but must be a hub id or a folder")
        known = [field.name for field in dataclasses.fields(EngineOptions)]
        if unknown := options.keys() - known:
            raise OptionError(f"LLM has no option {min(unknown)!r}; it takes {', '.join(known)}")
        self._name = os.fspath(model)
        with progress_bar("Loading") as progress:
            self._open_engine: Engine | None = Engine(model, EngineOptions(**options), progress)

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. If any prompt is invalid, none runs."""
        requests = self._requests(prompts, sampling_params)
        self._run(requests, use_tqdm)
        with self._engine.lock:  # another thread's step may still be writing the last token
            return [request.output() for request in requests]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        admission = self._engine.admission
        prompts = [admission.conversation(each, add_generation_prompt, chat_template_kwargs) for each in conversations]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def stream(
        self, prompt: Prompt | Sequence[Message], sampling_params: SamplingParams | None = None
    ) -> Iterator[CompletionOutput]:
        """Pieces of the answer to a prompt or a conversation, each with only what is new. Dropping it stops it."""
        single = self._engine.admission.conversation(prompt) if isinstance(prompt, list | tuple) else prompt
        return self._pieces(self._engine.request(single, sampling_params or SamplingParams()))  # type: ignore[arg-type]

    def score(
        self, prompts: Prompt | Iterable[Prompt], *, use_tqdm: bool = False
    ) -> list[Float32[np.ndarray, "tokens"]]:
        """For each prompt, the log probability of each token after the first."""
        results = self.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=use_tqdm)
        pairs = (zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=True) for result in results)
        return [np.array([step[token].logprob for token, step in pair if step], np.float32) for pair in pairs]

    def beam_search(self, prompts: Prompt | Iterable[Prompt], params: BeamSearchParams) -> list[BeamSearchOutput]:
        """For each prompt, the `beam_width` best continuations that the search finds."""
        if not isinstance(params, BeamSearchParams):
            raise RequestError(f"beam_search takes a BeamSearchParams, not {params!r}")
        engine = self._engine
        searches = [BeamSearch(params, partial(engine.request, prompt, name=name)) for name, prompt in _named(prompts)]
        run_searches(engine, searches, at_once=max(1, engine.options.max_num_seqs // params.beam_width))
        return [search.output() for search in searches]

    def get_tokenizer(self) -> Tokenizer:
        return self._engine_in_any_process.admission.tokenizer

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the weights as they are loaded, with the config and tokenizer, to a folder that `LLM` opens."""
        self._engine.blueprint.save(self._whole_model("save"), folder, overwrite)

    @property
    def model(self) -> LanguageModel:
        """A new float32 copy of the weights, as a Flax module. Changing it changes nothing until `update_weights`."""
        return LanguageModel.unpacked_from(self._whole_model("llm.model"))

    def update_weights(self, weights: LanguageModel | nnx.State) -> None:
        """Swap in the parameters of `model`, or some of them. Nothing compiles, and nothing cached is reused."""
        new = NewTensors.checked(self._whole_model("update_weights"), weights)
        self._engine.update_weights(new, set(new.values))

    def warm_up(self) -> None:
        """Compile every bucket now, so that no request waits for a compilation."""
        self._engine.warm_up()

    def close(self) -> None:
        """Give back the memory of the weights and the cache."""
        if self._open_engine:
            self._open_engine.close()
        self._open_engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LLM({self._name!r}, {self._open_engine.model.ops.describe() if self._open_engine else 'closed'})"

    @property
    def _engine(self) -> Engine:
        forks.refuse_forked_child()
        return self._engine_in_any_process

    @property
    def _engine_in_any_process(self) -> Engine:
        if self._open_engine is None:
            raise PallasiteError("this LLM is closed; make a new one")
        return self._open_engine

    def _whole_model(self, feature: str) -> Model:
        if not self._engine.hosts.alone:
            raise OptionError(f"{feature} needs all the weights in one process; load the model on one host")
        return self._engine.model

    def _requests(self, prompts: Any, params: Params) -> list[Request]:
        prompts = _named(prompts)
        each: Sequence[Any] = (
            params
            if isinstance(params, list | tuple)
            else [SamplingParams() if params is None else params] * len(prompts)
        )
        if len(each) != len(prompts):
            raise RequestError(
                f"there are {len(prompts)} prompts but {len(each)} SamplingParams; give one, or one each"
            )
        return [self._engine.request(prompt, own, name) for (name, prompt), own in zip(prompts, each, strict=True)]

    def _run(self, requests: list[Request], use_tqdm: bool) -> None:
        engine, start = self._engine, time.perf_counter()
        samples = [sample for request in requests for sample in request.samples]
        counted, done, tokens = dict.fromkeys(samples, 0), 0, 0
        try:
            engine.add(requests)
            with progress_bar("Generating", use_tqdm) as progress:
                for sample in samples:
                    while not sample.finish_reason:
                        for updated in counted.keys() & engine.step():
                            done += bool(updated.finish_reason)
                            tokens += updated.generated - counted[updated]
                            counted[updated] = updated.generated
                        progress(done, len(samples), f"{tokens / (time.perf_counter() - start):.0f} tokens/s")
                    if sample.error:
                        raise sample.error
        finally:
            engine.abort(requests)

    def _pieces(self, request: Request) -> Iterator[CompletionOutput]:
        reader = Reader(request)
        try:
            self._engine.add([request])
            while not reader.done:
                with self._engine.lock:  # another thread's step must not change a sample while it is read
                    if not request.finished:
                        self._engine.step()
                    pieces = reader.read()
                yield from pieces
        finally:
            if self._open_engine:
                self._open_engine.abort([request])


def _named(prompts: Any) -> list[tuple[str, Prompt]]:
    """One prompt or several, each with the name that an error gives it."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [("the prompt", prompts)]  # type: ignore[list-item]
    return [(f"prompt {index}", prompt) for index, prompt in enumerate(prompts)]
