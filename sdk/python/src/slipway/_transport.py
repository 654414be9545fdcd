"""What every generated call goes through: the token, errors, and reading the reply."""

import ssl
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple, TypeVar, cast
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from slipway._errors import CredentialsError, Refused, SlipwayError, Unavailable
from slipway._tokens import NO_TOKEN, Tokens
from slipway.models import Problem

# The server answers within 30 s, and a quiet stream has a keep-alive every 15 s.
TIMEOUT = httpx.Timeout(45, connect=10)
LOOPBACK = ("127.0.0.1", "localhost", "::1")

T = TypeVar("T")


class Frame(NamedTuple):
    """One server-sent event. The first of a stream has a cursor and no data."""

    cursor: int
    data: str


Frames = Generator[Frame, None, None]


class Transport:
    def __init__(self, url: str, tokens: Tokens, verify: ssl.SSLContext | bool) -> None:
        if not url.startswith(("http://", "https://")):
            raise SlipwayError(f"The server's URL must start with http:// or https://: {url!r}")
        self._tokens = tokens
        # As in kubectl, the environment's proxy is not for loopback.
        is_local = httpx.URL(url).host in LOOPBACK
        direct = httpx.HTTPTransport(verify=verify) if is_local else None
        self._http = httpx.Client(base_url=url, timeout=TIMEOUT, verify=verify, transport=direct)

    def close(self) -> None:
        self._http.close()

    def call(
        self,
        result: type[T],
        method: str,
        route: str,
        *,
        path: Mapping[str, str] | None = None,
        query: Mapping[str, object] | None = None,
        body: BaseModel | dict[str, Any] | None = None,
    ) -> T:
        route = route.format(**{name: quote(part, safe="") for name, part in (path or {}).items()})
        content = to_jsonable_python(body, by_alias=True, exclude_none=True)
        with self._send(method, route, query or {}, content) as response:
            response.read()
        if result is bytes:
            return cast(T, response.content)
        try:
            if issubclass(result, BaseModel):
                return result.model_validate_json(response.content)
            return cast(T, response.json() if _is(response, "application/json") else response.text)
        except ValueError as error:
            raise self._unreadable(error) from error

    def stream(self, method: str, route: str, *, query: Mapping[str, object]) -> Frames:
        with self._send(method, route, query) as response:
            if not _is(response, "text/event-stream"):
                raise self._unreadable("it is not a stream of events")
            yield from _frames(response.iter_bytes())

    @contextmanager
    def _send(
        self, method: str, route: str, query: Mapping[str, object], content: object = None
    ) -> Iterator[httpx.Response]:
        params = {name: _text(value) for name, value in query.items() if value is not None}
        try:
            # A token can be withdrawn before it expires, so a refused one is renewed once.
            for is_last in (False, True):
                token = self._tokens.get()
                headers = {"Authorization": f"Bearer {token}"} if token else {}
                with self._http.stream(
                    method, route, params=params, headers=headers, json=content
                ) as response:
                    if response.is_success:
                        yield response
                        return
                    if response.status_code == 401 and not token:
                        raise CredentialsError(NO_TOKEN)
                    if response.status_code != 401 or is_last:
                        raise _error(response.status_code, response.read())
                self._tokens.forget(token)
        except httpx.TransportError as error:
            raise Unavailable(f"Cannot reach Slipway at {self._place()}: {error}") from error

    def _place(self) -> httpx.URL:
        return self._http.base_url.copy_with(userinfo=b"")

    def _unreadable(self, why: object) -> SlipwayError:
        return SlipwayError(f"Is {self._place()} Slipway? Its reply cannot be read: {why}")


def _is(response: httpx.Response, content_type: str) -> bool:
    return str(response.headers.get("content-type")).startswith(content_type)


def _text(value: object) -> str:
    if isinstance(value, datetime):
        # One without a zone is local time, as everywhere in Python.
        return (value if value.tzinfo else value.astimezone()).isoformat()
    return str(value).lower() if isinstance(value, bool) else str(value)


def _error(status: int, body: bytes) -> SlipwayError:
    try:
        problem = Problem.model_validate_json(body)
        status, detail = problem.status, problem.detail
    except ValidationError:
        detail = "The reply is not Slipway's; a proxy may have sent it."
    if status == 429 or status >= 500:
        return Unavailable(f"{detail} (HTTP {status})")
    return Refused(status, detail)


def _frames(chunks: Iterable[bytes]) -> Iterator[Frame]:
    """Works on bytes, since Python also breaks text at characters that JSON may hold."""
    fields: dict[bytes, bytes] = {}
    unfinished = b""
    for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for line in (line.removesuffix(b"\r") for line in lines):
            if line:
                name, _, value = line.partition(b":")
                fields[name] = value.removeprefix(b" ")
                continue
            if fields.get(b"event") == b"error":
                raise _error(502, fields.get(b"data", b""))
            if b"id" in fields:
                yield Frame(int(fields[b"id"]), fields.get(b"data", b"").decode())
            fields = {}
