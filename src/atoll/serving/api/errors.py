"""Errors in the form that OpenAI's clients read."""

from typing import Any

from atoll.core.errors import AtollError
from atoll.serving.model_info import PromptTooLong
from atoll.serving.router import NoReplica, NoSuchAdapter

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_KNOWN: dict[type, tuple[int, str]] = {
    PromptTooLong: (400, "context_length_exceeded"),
    NoSuchAdapter: (404, "model_not_found"),
    NoReplica: (503, "unavailable"),
}


class ApiError(AtollError):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @classmethod
    def of(cls, error: AtollError) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        status, code = _KNOWN.get(type(error), (400, None))
        return cls(status, str(error), code)

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        message = str(self)[:2000].encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}
