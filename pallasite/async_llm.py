"""The front door for asyncio programs."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self

from pallasite.llm import open_engine
from pallasite.runtime.config.options import DEFAULT_MODEL
from pallasite.runtime.config.pooling_params import PoolingParams
from pallasite.runtime.config.sampling_params import SamplingParams
from pallasite.runtime.requests.adapters import AdapterChoice
from pallasite.runtime.requests.embedding import embedding_output
from pallasite.runtime.requests.outputs import CompletionOutput, EmbeddingRequestOutput, RequestOutput
from pallasite.runtime.requests.prompts import Prompt, keeps_whole_prompt
from pallasite.runtime.requests.request import Request
from pallasite.runtime.text.chat_template import Message
from pallasite.runtime.text.tokenizer import Tokenizer
from pallasite.sharding import private_apis
from pallasite.step_thread import StepThread, Unavailable

CLOSED = "this AsyncLLM is closed; make a new one"


class AsyncLLM:
    """A model that steps on a thread of its own. It takes the options of `LLM`, and belongs to no one event loop."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        self.model = os.fspath(model) if isinstance(model, os.PathLike) else model
        steps = StepThread(open_engine(model, options))
        self._open_steps: StepThread | None = steps
        self._stop = weakref.finalize(self, steps.stop, CLOSED)
        private_apis.before_threads_shut_down(self._stop)

    async def generate(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: AdapterChoice = None,
    ) -> RequestOutput:
        """The answer to a prompt or a conversation. Calls in progress share steps. Cancelling one stops it."""
        request = await self._request(prompt, sampling_params, lora_request)
        await self.steps.finish([request])
        return request.output()

    async def stream(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: AdapterChoice = None,
    ) -> AsyncGenerator[CompletionOutput, None]:
        """Pieces of the answer, each with only what is new. Closing or dropping the iterator stops it."""
        request = await self._request(prompt, sampling_params, lora_request)
        async with contextlib.aclosing(self.steps.run([request], streamed=True)) as news:
            async for pieces in news:
                for piece in pieces:
                    yield piece.output

    async def embed(
        self, prompt: Prompt, pooling_params: PoolingParams | None = None, *, lora_request: AdapterChoice = None
    ) -> EmbeddingRequestOutput:
        """The embedding of one prompt. Calls in progress share steps, also with those that generate."""
        self.steps.raise_if_unavailable()
        params = PoolingParams() if pooling_params is None else pooling_params
        request = await asyncio.to_thread(self._admit_embedding, prompt, params, lora_request)
        await self.steps.finish([request])
        return embedding_output(request)

    async def warm_up(self) -> None:
        """Compile every bucket now, so that no request waits for a compilation."""
        await asyncio.wrap_future(self.steps.warm_up())
        self.steps.raise_if_unavailable()

    def get_tokenizer(self) -> Tokenizer:
        return self.steps.engine.tokenizer

    def close(self) -> None:
        """Fail the requests in progress, and give back the memory of the weights and the cache."""
        self._open_steps = None
        self._stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    @property
    def steps(self) -> StepThread:
        """For the server; not public."""
        if self._open_steps is None:
            raise Unavailable(CLOSED)
        return self._open_steps

    async def _request(self, prompt: Any, params: SamplingParams | None, choice: AdapterChoice) -> Request:
        self.steps.raise_if_unavailable()  # here, because in a forked child the loop's worker threads may be gone
        return await asyncio.to_thread(self._admit, prompt, params, choice)

    def _admit(self, prompt: Any, params: SamplingParams | None, choice: AdapterChoice) -> Request:
        engine = self.steps.engine
        templated = engine.prompts.text_or_chat(prompt, keeps_whole_prompt(params))
        params = SamplingParams() if params is None else params
        return engine.make_request(templated, params, stop_at_context=True, adapter=engine.adapters.fit(choice))

    def _admit_embedding(self, prompt: Prompt, params: PoolingParams, choice: AdapterChoice) -> Request:
        engine = self.steps.engine
        return engine.make_embedding_request(prompt, params, adapter=engine.adapters.fit(choice))
