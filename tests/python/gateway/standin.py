"""A stand-in for the coordinator, whose calls a test can hold, refuse and count."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import tokenizers

from ringattn.v1 import ringattn_pb2 as pb

WORDS = ["[UNK]", "a", "b", "c", "spoilt", "busy"]


class StandIn:
    """A sequence's vector is its first id, its length and the number of the model."""

    def __init__(self):
        self.words = WORDS
        self.model = 1
        """Its number, or None for a service without one."""
        self.ready = True
        self.max_tokens = 1000
        self.token = None
        self.open = threading.Event()
        """Encode calls wait while it is clear."""
        self.open.set()
        self.calls = []
        """The client and the first ids of each."""
        self.priority = None
        self.cancelled = 0
        self.address = "127.0.0.1:0"

    def start(self):
        handlers = {
            "Encode": grpc.unary_stream_rpc_method_handler(
                self._encode, pb.EncodeRequest.FromString, pb.EncodeResponse.SerializeToString
            ),
            "GetModel": grpc.unary_unary_rpc_method_handler(self._get_model),
            "GetStatus": grpc.unary_unary_rpc_method_handler(self._get_status),
        }
        service = grpc.method_handlers_generic_handler("ringattn.v1.RingAttention", handlers)
        options = [("grpc.max_receive_message_length", -1)]
        self._server = grpc.server(ThreadPoolExecutor(16), [service], options=options)
        self.address = f"127.0.0.1:{self._server.add_insecure_port(self.address)}"
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()

    @contextlib.contextmanager
    def holding(self):
        self.calls.clear()
        self.open.clear()
        try:
            yield
        finally:
            self.open.set()

    def _admit(self, context):
        headers = dict(context.invocation_metadata())
        if self.token and headers.get("authorization") != f"Bearer {self.token}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong token")
        return headers

    def _get_status(self, request, context):
        self._admit(context)
        model = {"model": "/models/secret/letters", "model_fingerprint": str(self.model)}
        status = {"ready": self.ready, "ranks": [{"device": "cpu"}]} | (model if self.model else {})
        return pb.ServiceStatus(**status).SerializeToString()

    def _get_model(self, request, context):
        self._admit(context)
        vocabulary = {word: index for index, word in enumerate(self.words)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        return pb.Model(
            name="/models/secret/letters",
            fingerprint=str(self.model),
            tokenizer_json=tokenizer.to_str(),
            dtype=pb.DTYPE_F32,
            vocab_size=len(WORDS),
            max_tokens=self.max_tokens,
            width=1 << 16,
            embedding_width=3,
        ).SerializeToString()

    def _encode(self, request, context):
        firsts = [sequence.ids[0] for sequence in request.sequences]
        self.calls.append((self._admit(context).get("ringattn-client"), firsts))
        self.priority = request.execution.priority
        while not self.open.wait(0.01):
            if not context.is_active():
                self.cancelled += 1
                return
        if request.model_fingerprint != str(self.model):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "model_fingerprint is stale")
        if self.words.index("spoilt") in firsts:
            context.abort(grpc.StatusCode.OUT_OF_RANGE, "the output is not finite")
        if self.words.index("busy") in firsts:
            context.set_trailing_metadata([("grpc-retry-pushback-ms", "2500")])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the queue holds 30 s of work")
        rows = [(each.ids[0], len(each.ids), self.model) for each in request.sequences]
        yield pb.EncodeResponse(embeddings={"width": 3, "values": [x for r in rows for x in r]})
        report = {"job_id": "job", "weights": "f32", "timings": {"compute_ms": -0.001}}
        yield pb.EncodeResponse(report=report)


@contextlib.contextmanager
def running():
    service = StandIn()
    service.start()
    try:
        yield service
    finally:
        service.open.set()
        service.stop()


def vector(front, text, **headers):
    return front.result("/v1/embeddings", {"input": text}, **headers)["data"][0]["embedding"]
