"""What the gateway's flags say, and what its processes are told."""

from dataclasses import dataclass
from pathlib import Path

from .._access import Tls
from .._errors import InvalidInputError

TOKEN_GRACE_SECONDS = 10.0  # As the coordinator's.


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `ringattn gateway`, other than --server."""

    http: str | None = None
    tei_grpc: str | None = None
    processes: int | None = None
    auto_truncate: bool = False
    token_file: Path | None = None
    token_grace: float = TOKEN_GRACE_SECONDS
    metrics_token_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    insecure: bool = False
    server_token_file: Path | None = None
    server_tls: Tls | None = None

    def __post_init__(self) -> None:
        if self.auto_truncate and self.http is None:
            raise InvalidInputError("--auto-truncate is for /v1/embeddings, so it needs --http")


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """What the supervisor gives each process."""

    settings: Settings
    server: str
    http_socket: int | None
    """A descriptor that listens, which all the processes share."""
    grpc_address: str | None
    folder: Path
    """For what the processes count between them."""
