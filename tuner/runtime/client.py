"""Talks to a tuning service, through urllib: importing httpx would cost a third of a first lookup."""

import gzip
import json
import re
import urllib.request
import zlib
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any
from urllib.parse import unquote, urlencode, urlsplit

from tuner.spec.errors import InputError, StorageError
from tuner.spec.settings import is_loopback

MAX_REPLY_BYTES = 256 << 20


class Client:
    """Every failure is a `StorageError`, whose text holds no credential."""

    def __init__(self, url: str, token: str | None, timeout: float = 10.0) -> None:
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
            if "@" in parts.path + parts.query + parts.fragment:
                raise ValueError
        except ValueError:
            raise InputError(
                "the service's address is malformed: give http://HOST:PORT or https://HOST"
            ) from None
        self._token, self._timeout = token or unquote(parts.password or ""), timeout
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/")
        # With no handler for redirects, none is followed, and the token goes nowhere else.
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.HTTPHandler())
        if parts.scheme == "https":  # This one loads the certificates, which is slow.
            self._opener.add_handler(urllib.request.HTTPSHandler())
        self._opener.add_handler(urllib.request.UnknownHandler())
        if not is_loopback(parts.hostname):
            self._opener.add_handler(urllib.request.ProxyHandler())

    def get(
        self, path: str, params: Mapping[str, Any] | None = None, etag: str | None = None
    ) -> bytes | None:
        """The reply's body, or None if it still has this ETag."""
        return self._send(path, params, {"If-None-Match": etag} if etag else {})

    def post(self, path: str, json_text: str, params: Mapping[str, Any] | None = None) -> bytes | None:
        return self._send(path, params, {"Content-Type": "application/json"}, json_text.encode())

    def _send(
        self,
        path: str,
        params: Mapping[str, Any] | None,
        headers: dict[str, str],
        content: bytes | None = None,
    ) -> bytes | None:
        headers["Accept-Encoding"] = "gzip"
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        request = urllib.request.Request(
            f"{self.name}{path}?{urlencode(params or {})}".rstrip("?"), content, headers
        )
        try:
            with self._opener.open(request, timeout=self._timeout) as reply:
                packed = reply.headers["Content-Encoding"] == "gzip"
                body = (gzip.GzipFile(fileobj=reply) if packed else reply).read(MAX_REPLY_BYTES + 1)
        except (HTTPException, OSError, EOFError, ValueError, zlib.error) as error:
            cause = getattr(error, "reason", error)
            raise self._failure(f"did not answer: {str(cause) or type(error).__name__}") from None
        if len(body) > MAX_REPLY_BYTES:
            raise self._failure(f"sent more than {MAX_REPLY_BYTES >> 20} MiB")
        if reply.status not in (200, 304):
            raise self._failure(f"answered {reply.status}: {_detail(body) or reply.reason}")
        return body if reply.status == 200 else None

    def _failure(self, what: str) -> StorageError:
        what = what.replace(self._token, "***") if self._token else what
        return StorageError(f"the service at {self.name} {re.sub(r'[^ -~]', '?', what):.400}")


def _detail(body: bytes) -> str | None:
    try:
        return str(json.loads(body)["detail"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
