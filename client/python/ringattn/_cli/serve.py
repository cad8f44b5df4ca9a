"""`ringattn serve`."""

import contextlib
import inspect
import logging
from typing import Annotated

from typer import Option

from .._errors import InvalidInputError
from . import console, gateway, options


def serve(
    *,
    checkpoint: options.Checkpoint,
    model_name: Annotated[
        str | None,
        Option(metavar="NAME", help="For clients. By default the hub's name, or the folder's."),
    ] = None,
    ranks: options.Ranks,
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Where to serve gRPC. Port 0 picks a free one.")
    ] = options.DEFAULT_ADDRESS,
    front: gateway.Front,
    security: gateway.Security,
    metrics: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Serve Prometheus metrics at /metrics.")
    ] = None,
) -> None:
    """Run a service on this host until SIGTERM or Ctrl-C.

    Without --model it serves attention alone. A daemon that dies is started again.
    A flag --some-name can also come from the environment, as RINGATTN_SOME_NAME.
    """
    console.log.setLevel(logging.INFO)
    try:
        from .._local.service import LocalService
        from .._local.variables import unread_variables

        for name in unread_variables(inspect.signature(options.with_groups(serve)).parameters):
            console.log.warning("%s is set, but nothing reads it", name)
        front_end = None
        if front.http is not None or front.tei_grpc is not None:
            from .._gateway.settings import Settings
            from .._gateway.supervisor import Gateway

            if checkpoint.model is None:
                flag = "--tei-grpc" if front.http is None else "--http"
                raise InvalidInputError(f"{flag} takes text, so it needs --model")
            grace = gateway.coordinators_token_grace()
            front_end = Gateway(Settings(**vars(front) | vars(security), token_grace=grace))
        elif front.processes or front.auto_truncate:
            raise InvalidInputError("--processes and --auto-truncate need --http or --tei-grpc")
        if security.metrics_token_file and metrics is None and front.http is None:
            console.log.warning("--metrics-token-file has no use without --metrics or --http")
        flags = vars(checkpoint) | vars(ranks) | vars(security)
        with (
            LocalService(**flags, model_name=model_name, listen=listen, metrics=metrics) as service,
            front_end.serving(service._own_address()) if front_end else contextlib.nullcontext(),
        ):
            console.log.info("serving on %s", service.address)
            service.wait()
    except console.Interrupted:
        console.exit_now(0)
