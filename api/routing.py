"""What the routes and pages share: the types of parameters, JSON replies, and the statuses of errors."""

from typing import Annotated, Any

from fastapi import Depends, Header, Query, Request, Response

from tuner.api import schemas
from tuner.db.documents import Name
from tuner.spec.errors import InputError, TunerError, UnknownOperatorError, UnknownRevisionError
from tuner.spec.keys import compact
from tuner.spec.settings import MAX_REVISION

JSON = "application/json"


def _host(
    request: Request, host: Annotated[Name | None, Query(description="The sender's name.")] = None
) -> str:
    return host or (request.client.host if request.client else "unknown")


NO_NUL = r"^[^\x00]*$"
"""PostgreSQL takes no such character, even to compare it."""
Filter = Annotated[str | None, Query(pattern=NO_NUL)]
Host = Annotated[str, Depends(_host)]
RevisionNumber = Annotated[int | None, Query(ge=0, le=MAX_REVISION)]
AcceptEncoding = Annotated[str, Header(include_in_schema=False)]


def status_of(error: TunerError) -> int:
    if isinstance(error, UnknownOperatorError | UnknownRevisionError):
        return 404
    return 422 if isinstance(error, InputError) else 503


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """A route's errors for OpenAPI: these statuses, and those that any route can give."""
    return {status: {"model": schemas.Error} for status in (401, 403, 422, *statuses)}


def json_reply(data: object) -> Response:
    """For plain data, which skips FastAPI's slow check against the route's model."""
    return Response(compact(data), media_type=JSON)
