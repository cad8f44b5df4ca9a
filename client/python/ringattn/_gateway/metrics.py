"""Prometheus metrics, which any process reports for all, from files in the supervisor's folder."""

import prometheus_client as prometheus
from prometheus_client import multiprocess

CONTENT_TYPE = prometheus.CONTENT_TYPE_LATEST

_PREFIX = "ringattn_gateway_"
_SECONDS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 64)

_requests = prometheus.Counter(f"{_PREFIX}requests", "Requests that ended.", ["route", "status"])
_seconds = prometheus.Histogram(
    f"{_PREFIX}request_seconds", "From a request's start to its reply.", ["route"], buckets=_SECONDS
)
calls = prometheus.Counter(f"{_PREFIX}calls", "Encode calls to the service.")
tokens = prometheus.Counter(f"{_PREFIX}tokens", "Tokens that were encoded.")
truncated = prometheus.Counter(f"{_PREFIX}truncated_inputs", "Inputs that were cut.")
starts = prometheus.Counter(f"{_PREFIX}process_starts", "Starts of a process, the first too.")
active = prometheus.Gauge(
    f"{_PREFIX}active_requests", "Requests that wait or run.", multiprocess_mode="livesum"
)
held_bytes = prometheus.Gauge(
    f"{_PREFIX}held_bytes", "Memory that requests hold.", multiprocess_mode="livesum"
)
ready = prometheus.Gauge(
    f"{_PREFIX}ready_processes", "Processes that can answer.", multiprocess_mode="livesum"
)


def count_request(route: str, status: int | str, seconds: float) -> None:
    _requests.labels(route, status).inc()
    _seconds.labels(route).observe(seconds)


def render() -> bytes:
    registry = prometheus.CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return prometheus.generate_latest(registry)
