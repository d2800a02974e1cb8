"""One call to /v1/embeddings: its body, its engine requests, and its response."""

import base64
import time
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, SkipValidation

from pallasite.model.errors import RequestError
from pallasite.protocol import settings
from pallasite.protocol.bodies import Fields
from pallasite.protocol.errors import ApiError
from pallasite.protocol.settings import NamedAdapters
from pallasite.runtime.config.pooling_params import PoolingParams
from pallasite.runtime.requests.embedding import embedding_of
from pallasite.runtime.requests.prompts import Prompt
from pallasite.runtime.requests.request import Request

if TYPE_CHECKING:
    from pallasite.runtime.engine import Engine

EMBEDDINGS_URL = "/v1/embeddings"
MAX_INPUTS = 2048  # OpenAI's


class Pooling(Fields):
    """The fields that `PoolingParams` has under the same name, with the same meaning."""

    dimensions: int | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    truncate_prompt_tokens: int | None = None


class EmbeddingsBody(Pooling):
    model: str | None = None
    input: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    encoding_format: Literal["float", "base64"] = "float"
    user: str | None = Field(None, description="A label, with no effect on the answer.")


class EmbeddingsCall:
    streamed = False
    has_many_numbers = True

    def __init__(self, body: EmbeddingsBody, model: str, requests: list[Request]) -> None:
        self.requests = requests
        self._as_base64 = body.encoding_format == "base64"
        self._envelope = {
            "id": f"embd-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": model,
        }

    def response(self) -> dict[str, Any]:
        """Raises an `ApiError` if a request failed while it ran."""
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(request)}
            for index, request in enumerate(self.requests)
        ]
        num_read = sum(len(request.prompt_token_ids) for request in self.requests)
        return self._envelope | {"data": data, "usage": {"prompt_tokens": num_read, "total_tokens": num_read}}

    def _encoded(self, request: Request) -> str | list[float]:
        if request.error:
            raise ApiError.of(request.error)
        vector = embedding_of(request)
        return base64.b64encode(vector.astype("<f4").tobytes()).decode() if self._as_base64 else vector.tolist()


def prepare(engine: "Engine", body: Any, model_names: Sequence[str] | None, adapters: NamedAdapters) -> EmbeddingsCall:
    checked = EmbeddingsBody.read(body)
    model = settings.model_name(checked.model, model_names)
    inputs = settings.listed_prompts(checked.input, "input")
    if len(inputs) > MAX_INPUTS:
        raise ApiError(f"there are {len(inputs):,} inputs, but one call takes {MAX_INPUTS:,}; split it", param="input")
    prompts: list[Prompt] = [each if isinstance(each, str) else {"prompt_token_ids": each} for each in inputs]
    names = ["the input"] if len(prompts) == 1 else [f"input {index}" for index in range(len(prompts))]
    try:
        params = PoolingParams(**checked.model_dump(include=set(Pooling.model_fields)))
        pairs = zip(prompts, names, strict=True)
        adapter = adapters.get(model)
        requests = [engine.make_embedding_request(each, params, name, adapter=adapter) for each, name in pairs]
        return EmbeddingsCall(checked, model, requests)
    except RequestError as error:
        param = error.param if error.param in (*EmbeddingsBody.model_fields, None) else "input"
        raise ApiError(str(error), param=param, code=ApiError.of(error).code) from None
