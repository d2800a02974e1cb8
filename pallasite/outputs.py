"""The names that scripts import from `vllm.outputs`."""

from pallasite.runtime.requests.outputs import CompletionOutput, RequestOutput

__all__ = ["CompletionOutput", "RequestOutput"]
