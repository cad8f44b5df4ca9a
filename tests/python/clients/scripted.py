"""A stand-in for the coordinator, whose Encode calls go as a test says."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc

from ringattn.v1 import ringattn_pb2 as pb


class Scripted:
    """A sequence's vector is its first id and the number of the model."""

    def __init__(self):
        self.model = 1
        self.script = []  # For each of the next calls, a generator function of (request, context).
        self.requests = []
        self.clients = []
        self.address = "127.0.0.1:0"

    def start(self):
        handlers = {
            "Encode": grpc.unary_stream_rpc_method_handler(
                self._encode, pb.EncodeRequest.FromString, pb.EncodeResponse.SerializeToString
            ),
            "GetModel": grpc.unary_unary_rpc_method_handler(
                self._get_model, None, pb.Model.SerializeToString
            ),
        }
        service = grpc.method_handlers_generic_handler("ringattn.v1.RingAttention", handlers)
        self._server = grpc.server(ThreadPoolExecutor(4), [service])
        self.address = f"127.0.0.1:{self._server.add_insecure_port(self.address)}"
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()

    def rows(self, request, first=0, end=None):
        values = [x for each in request.sequences[first:end] for x in (each.ids[0], self.model)]
        return pb.EncodeResponse(embeddings={"first_vector": first, "width": 2, "values": values})

    def _get_model(self, request, context):
        limits = {"vocab_size": 1 << 20, "max_tokens": 8, "width": 2, "embedding_width": 2}
        return pb.Model(name="scripted", revision="abc", fingerprint=str(self.model), **limits)

    def _encode(self, request, context):
        self.requests.append(request)
        self.clients.append(dict(context.invocation_metadata())["ringattn-client"])
        if request.model_fingerprint != str(self.model):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "model_fingerprint is stale")
        if self.script:
            yield from self.script.pop(0)(request, context)
        yield self.rows(request)
        yield pb.EncodeResponse(report={"cp_size": 1, "weights": "f32"})


@contextlib.contextmanager
def running():
    service = Scripted()
    service.start()
    try:
        yield service
    finally:
        service.stop()
