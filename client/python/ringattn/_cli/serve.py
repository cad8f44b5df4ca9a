"""`ringattn serve`."""

import contextlib
import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from .._errors import InvalidInputError
from . import console, options


def serve(
    model: options.Model = None,
    revision: options.Revision = None,
    ranks: options.Ranks = None,
    device: options.Device = "auto",
    transport: options.Transport = "auto",
    dtype: options.ModelDType = None,
    max_tokens: options.MaxTokens = None,
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Where to serve gRPC. Port 0 picks a free one.")
    ] = options.DEFAULT_ADDRESS,
    http: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Serve OpenAI's /v1/embeddings there too.")
    ] = None,
    token_file: Annotated[
        Path | None, Option(metavar="PATH", help="Holds a bearer token that clients must send.")
    ] = None,
    tls_cert: Annotated[
        Path | None, Option(metavar="PATH", help="Serve TLS, with this PEM certificate chain.")
    ] = None,
    tls_key: options.TlsKey = None,
    tls_client_ca: Annotated[
        Path | None, Option(metavar="PATH", help="Require client certificates from this authority.")
    ] = None,
    metrics: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Serve Prometheus metrics at /metrics.")
    ] = None,
    metrics_token_file: Annotated[
        Path | None, Option(metavar="PATH", help="A scraper's token. By default the clients'.")
    ] = None,
    insecure: Annotated[
        bool, Option("--insecure", help="Listen beyond loopback without credentials.")
    ] = False,
) -> None:
    """Run a service on this host until SIGTERM or Ctrl-C.

    Without --model it serves attention alone. A daemon that dies is started again.
    A flag --some-name can also come from the environment, as RINGATTN_SOME_NAME.
    """
    console.log.setLevel(logging.INFO)
    try:
        from .._local.service import LocalService

        front = None
        if http is not None:
            from .._gateway.server import HttpFront

            if model is None:
                raise InvalidInputError("--http serves embeddings, so it needs --model")
            front = HttpFront(http, token_file, tls_cert, tls_key, tls_client_ca, insecure)
        with (
            LocalService(
                model=model,
                revision=revision,
                ranks=ranks,
                device=device,
                transport=transport,
                dtype=dtype,
                max_tokens=max_tokens,
                listen=listen,
                token_file=token_file,
                tls_cert=tls_cert,
                tls_key=tls_key,
                tls_client_ca=tls_client_ca,
                metrics=metrics,
                metrics_token_file=metrics_token_file,
                insecure=insecure,
            ) as service,
            front.serving(service) if front else contextlib.nullcontext(),
        ):
            console.log.info("serving on %s", service.address)
            service.wait()
    except console.Interrupted:
        console.exit_now(0)
