"""Talks to a tuning service."""

import json
import re
from collections.abc import Mapping
from typing import Any

import httpx

from tuner.spec.errors import InputError, StorageError
from tuner.spec.keys import compact
from tuner.spec.settings import is_loopback

MAX_REPLY_BYTES = 256 << 20


class Client:
    """Every failure is a `StorageError`, whose text holds no credential."""

    def __init__(self, url: str, token: str | None, timeout: float = 10.0) -> None:
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host or b"@" in parsed.raw_path:
            raise InputError("the service's address is malformed: give http://HOST:PORT or https://HOST")
        self._token, self._timeout = token or parsed.password, timeout
        self._url = parsed.copy_with(userinfo=b"", query=None, fragment=None)
        self.name = str(self._url).rstrip("/")

    def get(
        self, path: str, params: Mapping[str, Any] | None = None, etag: str | None = None
    ) -> bytes | None:
        """The reply's body, or None if it still has this ETag."""
        return self._send("GET", path, {"If-None-Match": etag} if etag else {}, params=params)

    def post(self, path: str, body: object, params: Mapping[str, Any] | None = None) -> bytes | None:
        content = compact(body)
        return self._send("POST", path, {"Content-Type": "application/json"}, params=params, content=content)

    def _send(self, method: str, path: str, headers: dict[str, str], **request: Any) -> bytes | None:
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        secure = self._url.scheme == "https"
        try:
            # Loading certificates is slow, and plain HTTP has no use for them: no redirect is followed.
            with (
                httpx.Client(
                    timeout=self._timeout, verify=secure, trust_env=secure or not is_loopback(self._url.host)
                ) as client,
                client.stream(method, self.name + path, headers=headers, **request) as reply,
            ):
                body = bytearray()
                for chunk in reply.iter_bytes():
                    body += chunk
                    if len(body) > MAX_REPLY_BYTES:
                        raise self._failure(f"sent more than {MAX_REPLY_BYTES >> 20} MiB")
        except (httpx.HTTPError, OSError, UnicodeError) as error:
            raise self._failure(f"did not answer: {str(error) or type(error).__name__}") from None
        if reply.status_code not in (200, 304):
            raise self._failure(f"answered {reply.status_code}: {_detail(body) or reply.reason_phrase}")
        return bytes(body) if reply.status_code == 200 else None

    def _failure(self, what: str) -> StorageError:
        what = what.replace(self._token, "***") if self._token else what
        return StorageError(f"the service at {self.name} {re.sub(r'[^ -~]', '?', what):.400}")


def _detail(body: bytearray) -> str | None:
    try:
        return str(json.loads(body)["detail"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
