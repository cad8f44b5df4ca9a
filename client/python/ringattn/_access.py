"""What a client shows a service, and whom it trusts."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

from ._errors import InvalidInputError
from ._files.text import read_text


@dataclass(frozen=True)
class Tls:
    """PEM files: the authority that signed the service's certificate, and for mutual TLS the
    client's own certificate and key."""

    ca: str | os.PathLike[str]
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None


class Access(TypedDict):
    """The keyword arguments of a connection."""

    token: str | None
    tls: Tls | None
    retry_seconds: NotRequired[float | None]


def read_token(path: str | os.PathLike[str] | None) -> str | None:
    return None if path is None else read_text(Path(path)).strip()


def read_pem(path: str | os.PathLike[str], label: str) -> bytes:
    text = read_text(Path(path))
    if f"{label}-----" not in text:
        raise InvalidInputError(f"{path} holds no {label.lower()} in PEM format")
    return f"{text}\n".encode()


def read_tls(tls: Tls) -> tuple[bytes, bytes | None, bytes | None]:
    """The authority, the key and the certificate, in gRPC's order."""
    authority = read_pem(tls.ca, "CERTIFICATE")
    if tls.cert is None and tls.key is None:
        return authority, None, None
    if tls.cert is None or tls.key is None:
        raise InvalidInputError("--tls-cert and --tls-key must be given together")
    return authority, read_pem(tls.key, "PRIVATE KEY"), read_pem(tls.cert, "CERTIFICATE")
