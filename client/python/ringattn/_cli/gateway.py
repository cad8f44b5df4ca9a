"""`ringattn gateway`, and the flags that `serve` shares with it."""

import dataclasses
import logging
import os
import signal
from pathlib import Path
from typing import Annotated

from typer import Option

from .._access import Tls
from .._errors import InvalidInputError
from .._gateway.settings import TOKEN_GRACE_SECONDS, Settings
from . import console, options
from .options import path_option

_DEFAULT_HTTP = "127.0.0.1:8000"


@dataclasses.dataclass
class Front:
    http: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Serve OpenAI's, Cohere's and TEI's HTTP routes there."),
    ] = None
    tei_grpc: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Serve text-embeddings-inference's gRPC API there."),
    ] = None
    processes: Annotated[
        int | None,
        Option(
            min=1, max=256, metavar="N", help="Of the gateway. By default half the cores, up to 8."
        ),
    ] = None
    auto_truncate: Annotated[
        bool, Option("--auto-truncate", help="Cut long inputs on /v1/embeddings too.")
    ] = False


@dataclasses.dataclass
class Security:
    token_file: Annotated[
        Path | None, path_option("Holds the token that clients must send, and the service takes.")
    ] = None
    metrics_token_file: Annotated[
        Path | None, path_option("A scraper's token for /metrics. By default the clients'.")
    ] = None
    tls_cert: Annotated[Path | None, path_option("Serve TLS, with this PEM certificate chain.")] = (
        None
    )
    tls_key: options.TlsKey = None
    tls_client_ca: Annotated[
        Path | None, path_option("Require client certificates from this authority.")
    ] = None
    insecure: Annotated[
        bool, Option("--insecure", help="Listen beyond loopback without credentials.")
    ] = False


def coordinators_token_grace() -> float:
    """`serve` leaves this variable to the coordinator, which names a bad value."""
    try:
        return float(os.environ.get("RINGATTN_TOKEN_GRACE", ""))
    except ValueError:
        return TOKEN_GRACE_SECONDS


def gateway(
    *,
    server: Annotated[
        str, Option(metavar="HOST:PORT", help="The service's gRPC address.")
    ] = options.DEFAULT_ADDRESS,
    front: Front,
    security: Security,
    token_grace: Annotated[
        float, Option(min=0, metavar="SECONDS", help="How long a replaced token stays good.")
    ] = TOKEN_GRACE_SECONDS,
    server_token_file: Annotated[
        Path | None, path_option("Holds the service's token, if that is not the clients'.")
    ] = None,
    tls_ca: Annotated[
        Path | None, path_option("Trust this authority for TLS to a service at HOST:PORT.")
    ] = None,
    server_tls_cert: Annotated[
        Path | None, path_option("The certificate to show a service that asks for one.")
    ] = None,
    server_tls_key: Annotated[
        Path | None, path_option("The private key of --server-tls-cert.")
    ] = None,
) -> None:
    """Take text for a running service, over HTTP and gRPC, until SIGTERM or Ctrl-C.

    With neither --http nor --tei-grpc, it serves HTTP on 127.0.0.1:8000. It waits for a service
    that is not up yet. A flag --some-name can also come from the environment, as
    RINGATTN_SOME_NAME.
    """
    console.log.setLevel(logging.INFO)
    try:
        from .._gateway.supervisor import Gateway
        from .._sdk.rpc import check_address

        if server.startswith("unix:/"):
            tls_ca = None  # The socket has no TLS, and a launcher sets this for its workers.
        else:
            check_address(server)
        if (server_tls_cert is None) != (server_tls_key is None):
            raise InvalidInputError("--server-tls-cert and --server-tls-key must be given together")
        if server_tls_cert is not None and tls_ca is None:
            raise InvalidInputError("--server-tls-cert and --server-tls-key need --tls-ca")
        if front.http is None and front.tei_grpc is None:
            front.http = _DEFAULT_HTTP
        if security.metrics_token_file and front.http is None:
            console.log.warning("--metrics-token-file has no use without --http")
        settings = Settings(
            **vars(front) | vars(security),
            token_grace=token_grace,
            server_token_file=server_token_file,
            server_tls=None if tls_ca is None else Tls(tls_ca, server_tls_cert, server_tls_key),
        )
        with Gateway(settings).serving(server):
            while True:
                signal.pause()
    except console.Interrupted:
        console.exit_now(0)
