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

from pallasite.model.adapters.adapter import LoRAAdapter
from pallasite.model.adapters.base import AdapterBase
from pallasite.model.adapters.fitted import FittedAdapter
from pallasite.model.checkpoints.export import export
from pallasite.model.errors import OptionError, PallasiteError, RequestError
from pallasite.model.training.language_model import LanguageModel
from pallasite.model.training.lora_model import LoRAModel
from pallasite.model.training.updates import NewTensors
from pallasite.progress import progress_bar
from pallasite.runtime.config.options import DEFAULT_MODEL
from pallasite.runtime.config.pooling_params import PoolingParams
from pallasite.runtime.config.sampling_params import BeamSearchParams, SamplingParams
from pallasite.runtime.config.vllm_keywords import read_options
from pallasite.runtime.driver import Driver
from pallasite.runtime.engine import CLOSED, Engine
from pallasite.runtime.execution import forks
from pallasite.runtime.features.beam_search import BeamSearch, run_searches
from pallasite.runtime.requests.adapters import AdapterChoice
from pallasite.runtime.requests.embedding import embedding_output
from pallasite.runtime.requests.outputs import BeamSearchOutput, CompletionOutput, EmbeddingRequestOutput, RequestOutput
from pallasite.runtime.requests.prompts import Prompt, keeps_whole_prompt
from pallasite.runtime.requests.request import Request
from pallasite.runtime.text.chat_template import Message
from pallasite.runtime.text.replies.model_replies import ReplyOptions
from pallasite.runtime.text.tokenizer import Tokenizer

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = AdapterChoice | Sequence[AdapterChoice]  # one for all prompts, or one for each


class LLM:
    """A model, loaded by hub id or from a folder. docs/reference.md lists the options."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        self._open_engine: Engine | None = open_engine(model, options)
        self._name = os.fspath(model)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. If any prompt is invalid, none runs."""
        requests = self._requests(prompts, sampling_params, lora_request)
        self._run(requests, use_tqdm)
        return [request.output() for request in requests]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them. Tools and their settings have OpenAI's forms."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        reader = self._engine.prompts
        reply = ReplyOptions(
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            reasoning_effort=reasoning_effort,
        )
        variables = chat_template_kwargs
        if isinstance(variables, Mapping | None):  # anything else is refused by the reader
            own = {
                "continue_final_message": continue_final_message,
                "chat_template": reader.tokenizer.template.name_or_source(chat_template),
            }
            variables = {**(variables or {}), **{name: value for name, value in own.items() if value}}
        opens_reply = not continue_final_message if add_generation_prompt is None else add_generation_prompt
        must_fit = keeps_whole_prompt(sampling_params)
        prompts = [reader.chat(each, opens_reply, variables, must_fit, reply) for each in conversations]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, lora_request=lora_request)

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: AdapterChoice = None,
    ) -> Iterator[CompletionOutput]:
        """Pieces of the answer to a prompt or a conversation, each with only what is new. Dropping it stops it."""
        engine = self._engine
        templated = engine.prompts.text_or_chat(prompt, keeps_whole_prompt(sampling_params))
        params, adapter = sampling_params or SamplingParams(), engine.adapters.fit(lora_request)
        return self._pieces(engine.make_request(templated, params, stop_at_context=True, adapter=adapter))

    def score(
        self, prompts: Prompt | Iterable[Prompt], *, use_tqdm: bool = False, lora_request: Adapters = None
    ) -> list[Float32[np.ndarray, "tokens"]]:
        """For each prompt, the log probability of each token after the first."""
        only_scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
        results = self.generate(prompts, only_scoring, use_tqdm=use_tqdm, lora_request=lora_request)
        pairs = (zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=True) for result in results)
        return [np.array([step[token].logprob for token, step in pair if step], np.float32) for pair in pairs]

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[EmbeddingRequestOutput]:
        """One embedding for each prompt, in order. If any prompt is invalid, none runs."""
        named = _named(prompts)
        params_of_each = _one_for_each(pooling_params, PoolingParams, len(named))
        requests = []
        for name, params, adapter in zip(named, params_of_each, self._adapters(lora_request, len(named)), strict=True):
            if truncate_prompt_tokens is not None and isinstance(params, PoolingParams):
                params = dataclasses.replace(params, truncate_prompt_tokens=truncate_prompt_tokens)
            requests.append(self._engine.make_embedding_request(named[name], params, name, adapter=adapter))
        with Driver(self._engine) as driver, progress_bar("Embedding", use_tqdm) as progress:
            driver.add(requests)
            for _ in driver.steps():
                progress(len(requests) - driver.num_unfinished, len(requests))
        return [embedding_output(request) for request in requests]

    def beam_search(
        self, prompts: Prompt | Iterable[Prompt], params: BeamSearchParams, *, lora_request: Adapters = None
    ) -> list[BeamSearchOutput]:
        """For each prompt, the `beam_width` best continuations that the search finds."""
        if not isinstance(params, BeamSearchParams):
            raise RequestError(f"beam_search takes a BeamSearchParams, not {params!r}")
        engine = self._engine
        named = _named(prompts)
        searches = [
            BeamSearch(params, partial(engine.make_request, named[name], name=name, adapter=adapter))
            for name, adapter in zip(named, self._adapters(lora_request, len(named)), strict=True)
        ]
        with Driver(engine) as driver:
            run_searches(driver, searches, max_at_once=max(1, engine.options.max_num_seqs // params.beam_width))
        return [search.output() for search in searches]

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings that apply where a request has none."""
        return self._engine.default_sampling_params()

    def get_tokenizer(self) -> Tokenizer:
        return self._engine_in_any_process.tokenizer

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the weights as they are loaded, with the config and tokenizer, to a folder that `LLM` opens."""
        self._engine.blueprint.save(self._engine.whole_model("save"), folder, overwrite)

    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        adapter: LoRAAdapter | str | os.PathLike[str] | None = None,
        dtype: str = "auto",
        overwrite: bool = False,
    ) -> None:
        """Write the weights as they are now, perhaps with an adapter merged, to a folder that transformers opens."""
        with progress_bar("Exporting") as progress:
            model = self._engine.whole_model("export")
            export(self._engine.blueprint, model, folder, adapter, dtype, overwrite, progress)

    def lora_model(self) -> LoRAModel:
        """The weights as they are now, frozen and not copied, as a differentiable function of a LoRA adapter."""
        return LoRAModel(self._engine.whole_model("lora_model"), AdapterBase.of(self._engine.blueprint))

    @property
    def model(self) -> LanguageModel:
        """A new float32 copy of the weights, as a Flax module. Changing it changes nothing until `update_weights`."""
        return LanguageModel.unpacked_from(self._engine.whole_model("llm.model"))

    def update_weights(self, weights: LanguageModel | nnx.State) -> None:
        """Swap in the parameters of `model`, or some of them. Nothing compiles, and nothing cached is reused."""
        new = NewTensors.checked(self._engine.whole_model("update_weights"), weights)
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
            raise PallasiteError(CLOSED)
        return self._open_engine

    def _requests(self, prompts: Any, params: Params, choices: Adapters) -> list[Request]:
        named = _named(prompts)
        params_of_each = _one_for_each(params, SamplingParams, len(named))
        return [
            self._engine.make_request(named[name], its_params, name, stop_at_context=True, adapter=adapter)
            for name, its_params, adapter in zip(
                named, params_of_each, self._adapters(choices, len(named)), strict=True
            )
        ]

    def _adapters(self, choices: Any, num_prompts: int) -> list[FittedAdapter | None]:
        if not isinstance(choices, list | tuple):
            return [self._engine.adapters.fit(choices)] * num_prompts
        if len(choices) != num_prompts:
            counts = f"there are {num_prompts} prompts but {len(choices)} entries in lora_request"
            raise RequestError(f"{counts}; give one, or one each with None for the base", param="lora_request")
        return self._engine.adapters.fit_each(choices)

    def _run(self, requests: list[Request], use_tqdm: bool) -> None:
        start = time.perf_counter()
        with Driver(self._engine) as driver, progress_bar("Generating", use_tqdm) as progress:
            driver.add(requests)
            total = driver.num_unfinished
            num_tokens = 0
            for updates in driver.steps():
                num_tokens += sum(update.num_new_tokens for update in updates)
                speed = num_tokens / (time.perf_counter() - start)
                progress(total - driver.num_unfinished, total, f"{speed:.0f} tokens/s")

    def _pieces(self, request: Request) -> Iterator[CompletionOutput]:
        with Driver(self._engine) as driver:
            driver.add([request], streamed=True)
            for updates in driver.steps():
                yield from (update.piece for update in updates if update.piece)


def open_engine(model: str | os.PathLike[str], options: Mapping[str, Any]) -> Engine:
    """The engine for the arguments of `LLM`. Every front door opens its own this way."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise OptionError(f"model is {model!r}, but must be a hub id or a folder")
    checked = read_options(options)
    with progress_bar("Loading") as progress:
        return Engine(model, checked, progress)


def engine_of(llm: LLM) -> Engine:
    """For the front doors that take a caller's `LLM`, such as `run_batch`."""
    return llm._engine


def _one_for_each(params: Any, kind: type, num_prompts: int) -> Sequence[Any]:
    if not isinstance(params, list | tuple):
        return [kind() if params is None else params] * num_prompts
    if len(params) != num_prompts:
        raise RequestError(f"there are {num_prompts} prompts but {len(params)} {kind.__name__}; give one, or one each")
    return params


def _named(prompts: Any) -> dict[str, Any]:
    """One prompt or several, by the name that an error gives each."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return {"the prompt": prompts}
    return {f"prompt {index}": prompt for index, prompt in enumerate(prompts)}
