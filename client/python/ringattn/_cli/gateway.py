"""`ringattn gateway`, and the flags that `serve` shares with it."""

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

_DEFAULT_HTTP = "127.0.0.1:8000"

Http = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="Serve OpenAI's, Cohere's and TEI's HTTP routes there."),
]
TeiGrpc = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="Serve text-embeddings-inference's gRPC API there."),
]
Processes = Annotated[
    int | None,
    Option(min=1, max=256, metavar="N", help="Of the gateway. By default half the cores, up to 8."),
]
AutoTruncate = Annotated[
    bool, Option("--auto-truncate", help="Cut long inputs on /v1/embeddings too.")
]


def coordinators_token_grace() -> float:
    """`serve` leaves this variable to the coordinator, which names a bad value."""
    try:
        return float(os.environ.get("RINGATTN_TOKEN_GRACE", ""))
    except ValueError:
        return TOKEN_GRACE_SECONDS


def _path(text: str) -> object:
    return Option(metavar="PATH", help=text)


def gateway(
    server: Annotated[
        str, Option(metavar="HOST:PORT", help="The service's gRPC address.")
    ] = options.DEFAULT_ADDRESS,
    http: Http = None,
    tei_grpc: TeiGrpc = None,
    processes: Processes = None,
    auto_truncate: AutoTruncate = False,
    token_file: Annotated[
        Path | None, _path("Holds the token that clients must send, and that the service takes.")
    ] = None,
    token_grace: Annotated[
        float, Option(min=0, metavar="SECONDS", help="How long a replaced token stays good.")
    ] = TOKEN_GRACE_SECONDS,
    metrics_token_file: Annotated[
        Path | None, _path("A scraper's token for /metrics. By default the clients'.")
    ] = None,
    tls_cert: Annotated[Path | None, _path("Serve TLS, with this PEM certificate chain.")] = None,
    tls_key: options.TlsKey = None,
    tls_client_ca: Annotated[
        Path | None, _path("Require client certificates from this authority.")
    ] = None,
    insecure: Annotated[
        bool, Option("--insecure", help="Listen beyond loopback without credentials.")
    ] = False,
    server_token_file: Annotated[
        Path | None, _path("Holds the service's token, if that is not the clients'.")
    ] = None,
    tls_ca: Annotated[
        Path | None, _path("Trust this authority for TLS to a service at HOST:PORT.")
    ] = None,
    server_tls_cert: Annotated[
        Path | None, _path("The certificate to show a service that asks for one.")
    ] = None,
    server_tls_key: Annotated[Path | None, _path("The private key of --server-tls-cert.")] = None,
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
        settings = Settings(
            http=_DEFAULT_HTTP if http is None and tei_grpc is None else http,
            tei_grpc=tei_grpc,
            processes=processes,
            auto_truncate=auto_truncate,
            token_file=token_file,
            token_grace=token_grace,
            metrics_token_file=metrics_token_file,
            tls_cert=tls_cert,
            tls_key=tls_key,
            tls_client_ca=tls_client_ca,
            insecure=insecure,
            server_token_file=server_token_file,
            server_tls=None if tls_ca is None else Tls(tls_ca, server_tls_cert, server_tls_key),
        )
        with Gateway(settings).serving(server):
            while True:
                signal.pause()
    except console.Interrupted:
        console.exit_now(0)
