"""The gateway, which turns text into ringattn.v1 calls. docs/http.md describes it.

`supervisor` holds the ports and keeps the processes running, and each of those runs `process`.
A request comes in through `http` or `tei_grpc`, and goes through `operations`, `engine`, `gather`
and `service`.
"""
