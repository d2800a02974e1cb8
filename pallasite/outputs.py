"""The names that scripts import from `vllm.outputs`."""

from pallasite.runtime.requests.outputs import CompletionOutput, EmbeddingOutput, EmbeddingRequestOutput, RequestOutput

__all__ = ["CompletionOutput", "EmbeddingOutput", "EmbeddingRequestOutput", "RequestOutput"]
