"""The KServe v2 protocol, through Triton's own client."""

import ml_dtypes
import numpy as np
import pytest

import ringattn
from ringattn import AttentionOptions, Execution
from test_attend import assert_matches, random_qkv, reference

triton = pytest.importorskip("tritonclient.grpc")
from tritonclient.grpc import service_pb2  # noqa: E402
from tritonclient.utils import InferenceServerException, np_to_triton_dtype  # noqa: E402

SEQUENCES = [[101, 7592, 2088, 999, 102], [101, 2748, 102]]
PADDED = {
    "input_ids": np.array([SEQUENCES[0], [-1, *SEQUENCES[1], 0]]),
    "attention_mask": np.array([[1] * 5, [0, 1, 1, 1, 0]], np.int32),
}


@pytest.fixture(scope="module")
def server(service):
    with triton.InferenceServerClient(service.address) as connection:
        yield connection


def infer(server, model, tensors, outputs=(), headers=None, **parameters):
    inputs = [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in tensors.items()
    ]
    wanted = [triton.InferRequestedOutput(name) for name in outputs]
    return server.infer(
        model, inputs, outputs=wanted, parameters=parameters, headers=headers, request_id="7"
    )


def test_the_server_and_its_models_describe_themselves(server):
    assert server.is_server_live()
    assert server.is_server_ready()
    assert server.get_server_metadata().version == ringattn.__version__
    assert server.is_model_ready("attention")
    assert server.is_model_ready("encoder", "1")
    assert not server.is_model_ready("encoder", "2")
    encoder = server.get_model_metadata("encoder")
    assert [x.name for x in encoder.inputs] == ["input_ids", "attention_mask"]
    assert [(x.name, x.datatype, x.shape) for x in encoder.outputs] == [
        ("embeddings", "FP32", [-1, 384])
    ]
    assert [x.name for x in server.get_model_metadata("attention").outputs] == ["out", "lse"]
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*no model 'bert'"):
        server.get_model_metadata("bert")


def test_attention_takes_flags_as_parameters(server):
    tensors = random_qkv()
    flags = {"window": "9,2", "softcap": 3, "q_scaling": 0.5, "cp_size": 2, "strategy": "ulysses"}
    result = infer(server, "attention", tensors, **flags)
    expected = reference(**tensors, window=(9, 2), softcap=3, q_scaling=0.5)
    assert_matches(result.as_numpy("out"), result.as_numpy("lse"), expected)
    response = result.get_response()
    assert response.id == "7"
    assert response.parameters["cp_size"].int64_param == 2
    assert response.parameters["strategy"].string_param == "ulysses"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_attention_gives_the_bits_of_attend(server, client, dtype):
    """Padded and fused, with lengths and a bias, and longer than a chunk."""
    generator = np.random.default_rng(0)
    tensors = {
        "qkv": generator.normal(size=(100, 24, 3 * 4 * 64)).astype(dtype),
        "input_lengths": generator.integers(0, 25, 100, np.int32),
        "relative_attention_bias": generator.normal(size=(4, 8)).astype(np.float32),
    }
    flags = {"num_heads": 4, "causal": True, "max_distance": 16}
    result = infer(
        server, "attention", tensors, outputs=["out"], cp_size=3, strategy="ring", **flags
    )
    execution = Execution(cp_size=3, strategy="ring")
    expected = client.attend(tensors, AttentionOptions(**flags), execution=execution).out
    assert result.as_numpy("out").dtype == dtype
    np.testing.assert_array_equal(result.as_numpy("out"), expected)
    assert result.as_numpy("lse") is None


@pytest.mark.parametrize(("sage", "cause"), [("auto", "runs on cpu"), ("1,2,3", "not 1,2,3")])
def test_sage_is_a_parameter_and_the_response_says_what_ran(server, sage, cause):
    response = infer(server, "attention", random_qkv(dtype=np.float16), sage=sage).get_response()
    assert response.parameters["precision"].string_param == "exact"
    assert cause in response.parameters["notes"].string_param


def test_a_nan_that_may_have_passed_the_mask_is_noted(server):
    tensors = random_qkv()
    tensors["v"][-1] = np.nan
    response = infer(server, "attention", tensors, causal=True).get_response()
    assert "NaN" in response.parameters["notes"].string_param


def test_the_encoder_leaves_out_padding(server, client):
    result = infer(server, "encoder", PADDED)
    np.testing.assert_allclose(result.as_numpy("embeddings"), client.encode(SEQUENCES), atol=1e-5)

    hidden = infer(server, "encoder", PADDED, pooling="none", cp_size=2).as_numpy("hidden")
    kept = PADDED["attention_mask"] == 1
    np.testing.assert_allclose(hidden[kept], client.encode(SEQUENCES, pooling="none"), atol=1e-4)
    assert not hidden[~kept].any()


def test_values_may_come_as_typed_contents(server, client):
    request = service_pb2.ModelInferRequest(model_name="encoder")
    ids = request.inputs.add(name="input_ids", datatype="INT64", shape=[1, 5])
    ids.contents.int64_contents.extend(SEQUENCES[0])
    response = server._client_stub.ModelInfer(request)
    vector = np.frombuffer(response.raw_output_contents[0], np.float32)
    np.testing.assert_allclose(vector, client.encode(SEQUENCES[:1]).values[0], atol=1e-5)

    ids.shape[1] = 1 << 62
    with pytest.raises(Exception, match="of INT64, but 40 bytes"):
        server._client_stub.ModelInfer(request)


@pytest.mark.parametrize(
    ("model", "change", "more", "cause"),
    [
        ("attention", {"mask": np.ones(1, np.float32)}, {}, "inputs has 'mask'"),
        ("attention", {"q": np.ones((1, 4, 16))}, {}, "q has datatype 'FP64'"),
        ("attention", {"q": np.ones((1, 4, 8), np.float32)}, {}, "head sizes must be equal"),
        ("attention", {"input_lengths": np.ones(1, np.float32)}, {}, "of INT32 or INT64"),
        ("attention", {}, {"casual": True}, "parameters has 'casual'"),
        ("attention", {}, {"window": 5}, "LEFT,RIGHT"),
        ("attention", {}, {"cp_size": 1.5}, "cp_size is '1.5'"),
        ("attention", {}, {"strategy": "star"}, "one of auto, ring"),
        ("attention", {}, {"sage": True}, "auto or Q,K,V"),
        ("encoder", {}, {"sage": "64,0,256"}, "sage.k_block is 0"),
        ("attention", {}, {"outputs": ["scores"]}, "gives out and lse"),
        ("encoder", {"attention_mask": np.array([[1, 0, 1, 1, 1]] * 2)}, {}, "after a gap"),
        ("encoder", {"attention_mask": np.zeros((2, 5), int)}, {}, "has 0 tokens"),
        ("encoder", {"attention_mask": np.ones((2, 4), int)}, {}, r"shape \[2, 4\]"),
        ("encoder", {"input_ids": np.full((2, 5), 2**32 + 5)}, {}, "no token id"),
    ],
)
def test_bad_input_is_named(server, model, change, more, cause):
    tensors = random_qkv() if model == "attention" else PADDED
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{cause}"):
        infer(server, model, tensors | change, **more)


def test_a_result_past_the_limit_is_refused_before_it_is_computed(server):
    with pytest.raises(InferenceServerException, match=r"RESOURCE_EXHAUSTED.*134217728"):
        infer(server, "encoder", {"input_ids": np.full((1000, 100), 101)}, pooling="none")


def test_it_needs_the_token_and_a_service_without_a_model_has_no_encoder(keys):
    headers = {"authorization": "Bearer sesame"}
    with (
        ringattn.LocalService(device="cpu", token_file=keys / "token") as service,
        triton.InferenceServerClient(service.address) as server,
    ):
        for call in (server.is_server_live, lambda: infer(server, "attention", random_qkv())):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                call()
        assert infer(server, "attention", random_qkv(), headers=headers).as_numpy("out").any()
        assert not server.is_model_ready("encoder", headers=headers)
        with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*--model"):
            infer(server, "encoder", PADDED, headers=headers)
