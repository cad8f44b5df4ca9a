"""A service of release 0.1.0 ignores newer settings, so its result must not pass for theirs."""

import pytest
import tokenizers

import ringattn
import scripted
from ringattn.v1 import ringattn_pb2 as pb


class Earlier(scripted.Scripted):
    """Its reports name no weights. If it has just replaced a later one, clients know that model."""

    def __init__(self, is_known):
        super().__init__()
        self._is_known = is_known

    def _get_model(self, request, context):
        model = super()._get_model(request, context)
        words = tokenizers.models.WordLevel({"a": 0, "b": 1}, "a")
        model.tokenizer_json = tokenizers.Tokenizer(words).to_str()
        model.fingerprint, model.layers = ("", 0) if self._is_known else ("later", 4)
        return model

    def _encode(self, request, context):
        self.requests.append(request)
        yield self.rows(request)
        yield pb.EncodeResponse(report={"cp_size": 1})


@pytest.fixture(params=[True, False], ids=["known", "swapped in"])
def client(request):
    service = Earlier(request.param)
    service.start()
    with ringattn.Client(service.address) as client:
        yield client
    service.stop()


def test_a_plain_call_is_served(client):
    assert client.encode([[5]]).values.tolist() == [[5, 1]]


@pytest.mark.parametrize(
    ("inputs", "options", "name"),
    [
        ([[5]], {"layers": [0]}, "layers"),
        ([[5]], {"layers": [3]}, "layers"),
        ([[5]], {"prefix": [0]}, "prefix"),
        (ringattn.Pair("a", "b"), {}, "pairs of texts"),
    ],
)
def test_a_newer_setting_is_refused_by_name(client, inputs, options, name):
    with pytest.raises(ringattn.Error, match=f"a release that takes no {name}"):
        client.encode(inputs, **options)
