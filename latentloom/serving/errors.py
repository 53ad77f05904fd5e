"""Errors in the format that OpenAI's clients expect."""

from pydantic import BaseModel
from starlette.responses import JSONResponse

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class Error(BaseModel):
    error: Problem


class APIError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def response(self) -> JSONResponse:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        # JSON lets a client send half of a surrogate pair, which cannot be encoded as UTF-8.
        message, param = (
            x and x.encode(errors="replace").decode() for x in (str(self), self.param)
        )
        problem = Problem(message=str(message), type=kind, param=param, code=self.code)
        content = Error(error=problem).model_dump()
        return JSONResponse(content, self.status, _HEADERS.get(self.status))
