"""Errors as OpenAI's clients expect them."""

from typing import Any

from pallasite.model.errors import ContextLengthError, PallasiteError, RequestError

ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(PallasiteError):
    """Clients retry 408, 409, 429 and 5xx, so a caller's mistake must get none of those."""

    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param=param)
        self.status, self.code = status, code

    @staticmethod
    def of(error: Exception) -> "ApiError":
        """What the caller is told when its request fails in the engine."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RequestError):
            code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
            return ApiError(str(error), param=error.param, code=code)
        return ApiError(str(error), 500)

    def body(self) -> dict[str, Any]:
        kind = ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
