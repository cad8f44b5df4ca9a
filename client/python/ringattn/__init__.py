"""The Python client of ringattn, a ring attention service.

with ringattn.LocalService(model="sentence-transformers/all-MiniLM-L6-v2") as service:
    with ringattn.Client(service.address) as client:
        vectors = client.encode(["A first text.", "A second."]).values
"""

import importlib
from typing import TYPE_CHECKING

from ._access import Tls
from ._errors import ContextLostError, Error, ExhaustedError, InvalidInputError, UnavailableError
from ._types import (
    AttendResult,
    AttentionOptions,
    EncodeOptions,
    EncodeResult,
    Execution,
    Model,
    Pair,
    Rank,
    Report,
    RerankOptions,
    RerankResult,
    ScoreOptions,
    ScoreResult,
    Status,
    Timings,
)

__version__ = "0.2.0"

__all__ = [
    "AsyncClient",
    "AttendResult",
    "AttentionOptions",
    "Client",
    "Context",
    "ContextLostError",
    "EncodeOptions",
    "EncodeResult",
    "Error",
    "Execution",
    "ExhaustedError",
    "InvalidInputError",
    "LocalService",
    "Model",
    "Pair",
    "Rank",
    "Report",
    "RerankOptions",
    "RerankResult",
    "ScoreOptions",
    "ScoreResult",
    "Status",
    "Timings",
    "Tls",
    "UnavailableError",
    "shared_array",
]

if TYPE_CHECKING:
    from ._local.service import LocalService
    from ._sdk.aio import AsyncClient
    from ._sdk.arrays import shared_array
    from ._sdk.client import Client
    from ._sdk.context import Context
else:

    def __getattr__(name: str) -> object:
        # These load gRPC, which `ringattn --help` should not wait for.
        module = {
            "AsyncClient": "._sdk.aio",
            "Client": "._sdk.client",
            "Context": "._sdk.context",
            "LocalService": "._local.service",
            "shared_array": "._sdk.arrays",
        }.get(name)
        if module is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(module, __name__), name)
