"""`ringattn serve`."""

import contextlib
import inspect
import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from .._errors import InvalidInputError
from . import console, gateway, options


def serve(
    model: options.Model = None,
    revision: options.Revision = None,
    model_name: Annotated[
        str | None,
        Option(metavar="NAME", help="For clients. By default the hub's name, or the folder's."),
    ] = None,
    ranks: options.Ranks = None,
    device: options.Device = "auto",
    transport: options.Transport = "auto",
    dtype: options.ModelDType = None,
    max_tokens: options.MaxTokens = None,
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Where to serve gRPC. Port 0 picks a free one.")
    ] = options.DEFAULT_ADDRESS,
    http: gateway.Http = None,
    tei_grpc: gateway.TeiGrpc = None,
    processes: gateway.Processes = None,
    auto_truncate: gateway.AutoTruncate = False,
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
        from .._local.variables import unread_variables

        for name in unread_variables(inspect.signature(serve).parameters):
            console.log.warning("%s is set, but nothing reads it", name)
        front = None
        if http is not None or tei_grpc is not None:
            from .._gateway.settings import Settings
            from .._gateway.supervisor import Gateway

            if model is None:
                flag = "--tei-grpc" if http is None else "--http"
                raise InvalidInputError(f"{flag} takes text, so it needs --model")
            front = Gateway(
                Settings(
                    http=http,
                    tei_grpc=tei_grpc,
                    processes=processes,
                    auto_truncate=auto_truncate,
                    token_file=token_file,
                    token_grace=gateway.coordinators_token_grace(),
                    metrics_token_file=metrics_token_file,
                    tls_cert=tls_cert,
                    tls_key=tls_key,
                    tls_client_ca=tls_client_ca,
                    insecure=insecure,
                )
            )
        elif processes or auto_truncate:
            raise InvalidInputError("--processes and --auto-truncate need --http or --tei-grpc")
        with (
            LocalService(
                model=model,
                revision=revision,
                model_name=model_name,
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
            front.serving(service._own_address()) if front else contextlib.nullcontext(),
        ):
            console.log.info("serving on %s", service.address)
            service.wait()
    except console.Interrupted:
        console.exit_now(0)
