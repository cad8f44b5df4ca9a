"""A client keeps a model's description, and follows the service to another model."""

import asyncio
import contextlib
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ringattn
from harness import wait_for
from ringattn._sdk import encode
from ringattn._sdk.rpc import Channel
from ringattn.v1 import ringattn_pb2 as pb

TEXT = "the ring turns"


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


@pytest.fixture
def folder(minilm, tmp_path):
    """MiniLM's first layer."""
    folder = shutil.copytree(minilm, tmp_path / "model", ignore=shutil.ignore_patterns("model.*"))
    weights = load_file(minilm / "model.safetensors")
    weights = {name: w for name, w in weights.items() if "layer." not in name or "layer.0" in name}
    save_file(weights, folder / "model.safetensors")
    edit_json(folder / "config.json", lambda config: config.update(num_hidden_layers=1))
    return folder


def swap_two_words(folder):
    def swap(tokenizer):
        ids = tokenizer["model"]["vocab"]
        ids["ring"], ids["turns"] = ids["turns"], ids["ring"]

    edit_json(folder / "tokenizer.json", swap)


def fingerprint(folder, **flags):
    with (
        ringattn.LocalService(model=folder, device="cpu", **flags) as service,
        service.client() as client,
    ):
        assert client.status().model_fingerprint == client.model().fingerprint
        return client.model().fingerprint


def test_the_fingerprint_follows_all_that_changes_a_result_and_nothing_else(folder, tmp_path):
    seen = [fingerprint(folder)]
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "notes.json").write_text("{}")
    assert fingerprint(copy) == seen[0]

    seen.append(fingerprint(folder, max_tokens=8))
    swap_two_words(folder)
    seen.append(fingerprint(folder))
    edit_json(folder / "config.json", lambda config: config.update(layer_norm_eps=1e-3))
    seen.append(fingerprint(folder))
    weights = load_file(folder / "model.safetensors")
    weights["encoder.layer.0.output.dense.bias"][-1] += 1
    save_file(weights, folder / "model.safetensors")
    seen.append(fingerprint(folder))
    assert len(set(seen)) == 5


def test_a_repeated_encode_asks_for_nothing_else(client, monkeypatch):
    first = client.encode(TEXT).values
    monkeypatch.setattr(Channel, "call", lambda *arguments: pytest.fail(f"called {arguments}"))
    np.testing.assert_array_equal(client.encode(TEXT).values, first)


def test_a_call_is_served_with_the_fingerprint_or_with_none(client):
    def vector(made_for):
        request = pb.EncodeRequest(sequences=[{"ids": [101, 102]}], model_fingerprint=made_for)
        with client._channel.encode(request.SerializeToString(), 60) as replies:
            return next(replies).embeddings.values

    assert vector("") == vector(client.model().fingerprint)
    with pytest.raises(ringattn.InvalidInputError, match=r"model_fingerprint is .stale.*GetModel"):
        vector("stale")


@pytest.mark.parametrize("kind", [ringattn.Client, ringattn.AsyncClient])
def test_a_client_follows_a_restart_with_another_model(folder, kind):
    async def answer(call):
        return await call if asyncio.iscoroutine(call) else call

    async def check_restart(client, address, text, **flags):
        with (
            ringattn.LocalService(model=folder, device="cpu", listen=address, **flags),
            ringattn.Client(address) as fresh,
        ):
            for _ in range(200):
                try:
                    await answer(client.status())
                    break
                except ringattn.UnavailableError:
                    await asyncio.sleep(0.05)
            got = (await answer(client.encode(text))).values
            np.testing.assert_array_equal(got, fresh.encode(text).values)
            with pytest.raises(ringattn.InvalidInputError, match="the model's limit"):
                await answer(client.encode(TEXT * 500))
            return got

    async def main():
        with ringattn.LocalService(model=folder, device="cpu", max_tokens=8) as service:
            client = kind(service.address)
            before = (await answer(client.encode(TEXT))).values
        swap_two_words(folder)  # The service refuses the ids.
        after = await check_restart(client, service.address, TEXT, max_tokens=8)
        assert not np.allclose(before, after, atol=1e-3)
        await check_restart(client, service.address, TEXT * 9)  # The client would refuse the text.
        await answer(client.close())

    asyncio.run(main())


def test_a_call_that_has_given_rows_does_not_go_on_with_another_model(folder, monkeypatch):
    monkeypatch.setattr(encode, "_CALL_VECTORS", 1)
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(ringattn.LocalService(model=folder, device="cpu"))
        client = stack.enter_context(service.client())
        client.encode(TEXT)
        firsts = []

        def is_back():
            with contextlib.suppress(ringattn.UnavailableError):
                return client.status().ready

        def restart_between_requests(stage, done, total):
            service.stop()
            swap_two_words(folder)
            stack.enter_context(
                ringattn.LocalService(model=folder, device="cpu", listen=service.address)
            )
            wait_for(is_back, "the new service")

        with pytest.raises(ringattn.InvalidInputError, match="model_fingerprint"):
            client.encode(
                [TEXT, TEXT],
                on_rows=lambda first, rows: firsts.append(first),
                on_progress=restart_between_requests,
            )
        assert firsts == [0]
