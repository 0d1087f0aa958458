"""Errors in OpenAI's form."""

import logging
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from mxfour._terminal import printable

_MAX_MESSAGE = 1000  # characters, since a message may quote the request


class Refusal(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        """The rest of mxfour objects to its input with ValueError."""
        match error:
            case Refusal():
                return error
            case ValidationError():
                # Of a union's alternatives, the one that got furthest.
                worst = max(error.errors(), key=lambda each: len(each["loc"]))
                name = ".".join(str(step) for step in worst["loc"] if _is_field(step))
                if worst["type"] == "extra_forbidden":
                    return cls(f"{name} is not supported", name, code="unsupported_parameter")
                return cls(f"{name}: {worst['msg']}", name)
            case HTTPException():
                return cls(error.detail, status=error.status_code)
            case ValueError() | TimeoutError():
                return cls(str(error))
        logging.getLogger("uvicorn.error").error(printable(repr(error)), exc_info=error)
        is_models = isinstance(error, FloatingPointError)
        return cls(str(error) if is_models else "the server failed; see its log", status=500)

    @property
    def body(self) -> dict[str, Any]:
        return {
            "message": str(self)[:_MAX_MESSAGE],
            "type": "server_error" if self.status >= 500 else "invalid_request_error",
            "param": self.param and self.param[:_MAX_MESSAGE],
            "code": self.code,
        }


def _is_field(step: str | int) -> bool:
    """pydantic also lists a union's alternative by its type."""
    return isinstance(step, int) or not (
        "[" in step or step in ("str", "int") or step[:1].isupper()
    )
