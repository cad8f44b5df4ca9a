"""OpenAI's routes under `serve --http`, through its own client and through plain requests."""

import contextlib
import http.client
import json
import re
import socket
import ssl
import urllib.parse

import numpy as np
import pytest

from harness import assert_refused, run, serve, wait_for

openai = pytest.importorskip("openai", reason="needs the openai package")

TEXTS = ["A first text.", "Un café, s'il vous plaît."]


def url_of(service):
    return re.search(r"^serving HTTP on (\S+)$", service.log.read_text(), re.MULTILINE)[1]


def connect(service):
    return contextlib.closing(http.client.HTTPConnection(urllib.parse.urlsplit(url_of(service))[1]))


def official(url, key="unused", **http):
    transport = openai.DefaultHttpxClient(trust_env=False, **http)  # Never through a proxy.
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=transport)


@pytest.fixture(scope="module")
def api(service):
    with official(url_of(service)) as one:
        yield one


def vectors(reply):
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data])


def test_the_listed_model_can_be_retrieved_and_no_other(api):
    (listed,) = api.models.list().data
    assert api.models.retrieve(listed.id) == listed
    with pytest.raises(openai.NotFoundError, match="there is no model 'other'"):
        api.models.retrieve("other")


# The client asks for base64, and decodes it, unless it is told otherwise.
@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_the_openai_client_gets_the_sdks_vectors(api, client, options):
    model = api.models.list().data[0].id
    reply = api.embeddings.create(model=model, input=TEXTS, user="someone", **options)
    expected = client.encode(TEXTS)
    np.testing.assert_allclose(vectors(reply), expected, atol=1e-6)
    assert (reply.object, reply.model) == ("list", client.model().name)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(expected.input_lengths)


@pytest.mark.parametrize("given", ["hello", ["hello"], [101, 7592, 102], [[101, 7592, 102]]])
def test_every_form_of_input_takes_dimensions(api, client, given):
    reply = api.embeddings.create(model="any", input=given, dimensions=32)
    np.testing.assert_allclose(vectors(reply), client.encode("hello", dimensions=32), atol=1e-6)


def test_a_long_input_is_refused_or_else_reported_as_cut(api):
    request = {"model": "any", "input": ["a", "a " * 300]}
    with pytest.raises(openai.BadRequestError, match=r"input 1 has 302 tokens.*limit is 256"):
        api.embeddings.create(**request)
    reply = api.embeddings.create(**request, extra_body={"truncate": True})
    assert [item.model_extra for item in reply.data] == [{}, {"truncated_from": 302}]
    assert reply.usage.total_tokens == 3 + 256


def test_a_request_for_8_bits_is_told_what_ran(api):
    assert api.embeddings.create(model="any", input="a").model_extra == {}
    extra = api.embeddings.create(model="any", input="a", extra_body={"sage": "auto"}).model_extra
    assert extra["precision"] == "exact"
    assert "not f32" in extra["notes"][0]


@pytest.mark.parametrize(
    ("body", "field", "cause"),
    [
        (b"{", None, "not valid JSON"),
        (b"\xff", None, "not UTF-8"),
        (b"[]", None, "JSON object"),
        ({}, "input", "missing or empty"),
        ({"input": []}, "input", "missing or empty"),
        ({"input": 5}, "input", "input is 5"),
        ({"input": ["a", None]}, "input", "input 1 is null"),
        ({"input": [[True]]}, "input", "input 0 is [true]"),
        ({"input": ["a"] * 2049}, "input", "limit is 2048"),
        ({"input": [30522]}, None, "outside the vocabulary"),
        ({"input": "\ud800"}, None, "not UTF-8"),
        ({"input": "a", "dimensions": "8"}, "dimensions", "positive integer"),
        ({"input": "a", "dimensions": 385}, None, "from 1 to 384"),
        ({"input": "a", "dimensions": 2**70}, None, "dimensions"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format", '"base64"'),
        ({"input": "a", "sage": "64"}, "sage", "like 64,64,256"),
        ({"inputs": "a"}, "inputs", "Did you mean 'input'?"),
    ],
)
def test_a_bad_request_gets_openais_error_shape(service, body, field, cause):
    with connect(service) as connection:
        data = body if isinstance(body, bytes) else json.dumps(body)
        connection.request("POST", "/v1/embeddings", data)
        reply = connection.getresponse()
        error = json.load(reply)["error"]
    assert (reply.status, error["type"], error["param"]) == (400, "invalid_request_error", field)
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("method", "path", "length", "status"),
    [
        ("POST", "/embeddings", 0, 404),
        ("GET", "/v1/embeddings", 0, 405),
        ("POST", "/v1/embeddings", 129 << 20, 413),
    ],
)
def test_other_refusals_have_that_shape_too(service, method, path, length, status):
    with connect(service) as connection:
        connection.request(method, path, headers={"Content-Length": str(length)})
        reply = connection.getresponse()
        assert (reply.status, json.load(reply)["error"]["type"]) == (
            status,
            "invalid_request_error",
        )


def test_hanging_up_cancels_the_job(service, client):
    with connect(service) as connection:
        connection.request("POST", "/v1/embeddings", json.dumps({"input": [[2000] * 256] * 2048}))
        wait_for(lambda: client.status().running_jobs, "the job")
    wait_for(lambda: "Encode failed: CANCELLED" in service.log.read_text()[-400:], "its end", 30)


def test_http_has_the_services_token_and_mutual_tls(minilm, keys, tmp_path):
    flags = ["--model", minilm, "--http", "localhost:0", "--token-file", keys / "token"]
    flags += ["--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"]
    with serve(tmp_path, *flags, "--tls-client-ca", keys / "client.pem") as service:

        def embed(token, holder):
            tls = ssl.create_default_context(cafile=keys / "server.pem")
            if holder:
                tls.load_cert_chain(keys / f"{holder}.pem", keys / f"{holder}.key")
            with official(url_of(service), token, verify=tls) as api:
                return api.embeddings.create(model="any", input="a")

        assert vectors(embed("sesame", "client")).shape == (1, 384)
        with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
            embed("sesamE", "client")
        for holder in (None, "stranger"):
            with pytest.raises(openai.APIConnectionError):
                embed("sesame", holder)
    assert service.process.returncode == 0


def test_a_bad_address_is_refused_before_the_model_is_sought():
    assert_refused(run("serve", "--http", "127.0.0.1:0"), "needs --model")
    assert_refused(run("serve", "--model", "/absent", "--http", "0.0.0.0:0"), "--token-file")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert_refused(run("serve", "--model", "/absent", "--http", address), "in use")
