"""Tokens and certificates, which are read again when their files are replaced."""

import hmac
import logging
import math
import os
import re
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from .._access import read_pem, read_tls, read_token
from .._errors import InvalidInputError
from .errors import Fault, RequestError
from .settings import Settings

_log = logging.getLogger("ringattn")

T = TypeVar("T")


class Watched(Generic[T]):
    """A value that is made from files. While they are broken or away, the last good one stays."""

    def __init__(self, load: Callable[[], T], *paths: str | os.PathLike[str] | None) -> None:
        self._load = load
        self._paths = [Path(path) for path in paths if path is not None]
        self._contents = self._read()
        self.value = self.previous = load()
        self.replaced_at = -math.inf

    def refresh(self) -> None:
        if (contents := self._read()) == self._contents:
            return
        self._contents = contents
        try:
            value = self._load()
        except InvalidInputError as error:
            _log.warning("%s. The gateway keeps what it read before.", str(error).rstrip("."))
            return
        if value != self.value:
            self.previous, self.value, self.replaced_at = self.value, value, time.monotonic()

    def _read(self) -> list[bytes]:
        try:
            return [path.read_bytes() for path in self._paths]
        except OSError:
            return []


class Identity(NamedTuple):
    """What the gateway shows its clients: for HTTP, and as PEM for gRPC."""

    context: ssl.SSLContext
    certificate: bytes
    key: bytes
    client_authority: bytes | None


def _watch_token(path: Path | None) -> Watched[str | None]:
    def load() -> str | None:
        token = read_token(path)
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            raise InvalidInputError(f"the token in {path} must be one word of printable ASCII")
        return token

    return Watched(load, path)


def _load_identity(settings: Settings) -> Identity | None:
    certificate, key, authority = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if (certificate is None) != (key is None):
        raise InvalidInputError("--tls-cert and --tls-key must be given together")
    if certificate is None or key is None:
        if authority is not None:
            raise InvalidInputError("--tls-client-ca needs --tls-cert and --tls-key")
        return None
    identity = Identity(
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        read_pem(certificate, "CERTIFICATE"),
        read_pem(key, "PRIVATE KEY"),
        read_pem(authority, "CERTIFICATE") if authority else None,
    )
    try:
        identity.context.load_cert_chain(certificate, key, password="")
        if authority is not None:
            identity.context.load_verify_locations(authority)
            identity.context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        files = ", ".join(str(path) for path in (certificate, key, authority) if path)
        raise InvalidInputError(f"cannot serve TLS with {files}: {error}") from None
    return identity


def _matches(token: str | None, authorization: str) -> bool:
    scheme, _, shown = authorization.partition(" ")
    return token is None or (
        scheme.lower() == "bearer"
        and hmac.compare_digest(shown.encode(errors="replace"), token.encode())
    )


class Credentials:
    def __init__(self, settings: Settings) -> None:
        self._grace = settings.token_grace
        self.token = _watch_token(settings.token_file)
        self.metrics_token = _watch_token(settings.metrics_token_file or settings.token_file)
        self.server_token = _watch_token(settings.server_token_file or settings.token_file)
        served = settings.tls_cert, settings.tls_key, settings.tls_client_ca
        self.identity = Watched(lambda: _load_identity(settings), *served)
        tls = settings.server_tls
        shown = () if tls is None else (tls.ca, tls.cert, tls.key)
        self.server_tls = Watched(lambda: None if tls is None else read_tls(tls), *shown)

    def refresh(self) -> None:
        for token in self.token, self.metrics_token, self.server_token:
            token.refresh()
        self.identity.refresh()
        self.server_tls.refresh()

    def check(self, authorization: str, for_metrics: bool = False) -> None:
        """`authorization` is the header's value."""
        token = self.metrics_token if for_metrics else self.token
        if _matches(token.value, authorization):
            return
        token.refresh()  # The client may have read the new file first.
        in_grace = time.monotonic() < token.replaced_at + self._grace
        if not (
            _matches(token.value, authorization)
            or (in_grace and _matches(token.previous, authorization))
        ):
            message = "the API key is missing or wrong: it is the service's token"
            raise RequestError(Fault.UNAUTHORIZED, message)
