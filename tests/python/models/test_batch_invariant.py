"""--batch-invariant: a text gives the same bits alone and in any batch."""

import checkpoints as tiny
import numpy as np
import pytest

import families
import harness
import ringattn

IDS = families.random_ids(1, 2, 7, 33, 250, 101, 18, 255)


@pytest.fixture(scope="module", params=[pytest.param("cuda", marks=harness.ON_GPU), "cpu"])
def service(request, tmp_path_factory):
    """A causal model with a head, on three ranks."""
    folder = tmp_path_factory.mktemp("invariant")
    sizes = {"hidden_size": 128, "intermediate_size": 200, "head_dim": 64, "num_labels": 3}
    tiny.save_model(folder, "qwen3", "SequenceClassification", **sizes)
    with ringattn.LocalService(
        model=folder, device=request.param, ranks=3, batch_invariant=True
    ) as started:
        yield started


@pytest.fixture(scope="module")
def client(service):
    with service.client() as connection:
        yield connection


@pytest.mark.parametrize("pooling", ["mean", "logits", "none"])
@pytest.mark.parametrize(("ranks", "strategy"), [(None, "auto"), (3, "auto"), (2, "ulysses")])
def test_bits_are_those_of_each_text_alone(client, ranks, strategy, pooling):
    options = {
        "pooling": pooling,
        "execution": ringattn.Execution(cp_size=ranks, strategy=strategy),
    }
    alone = [client.encode([ids], **options).values for ids in IDS]
    np.testing.assert_array_equal(client.encode(IDS, **options).values, np.concatenate(alone))
    copies = 20 if ranks is None else 1  # Enough for the service to want several ranks.
    result = client.encode(IDS[::-1] * copies, **options)
    np.testing.assert_array_equal(result.values, np.concatenate(alone[::-1] * copies))
    assert result.report.cp_size == (ranks or 1)


def test_a_batch_is_never_sharded(service):
    flags = ["--batch", 2, "--tokens", 8, "--cp-size", 2]
    reply = harness.run("bench", "encode", *flags, "--server", service.address)
    harness.assert_refused(reply, "--batch-invariant takes one sequence at a time")


def test_it_is_part_of_the_fingerprint(tmp_path):
    tiny.write(tmp_path / "config.json", tiny.config_of("bert"))
    models = []
    for invariant in (False, True):
        with tiny.serve(tmp_path, random_weights=True, batch_invariant=invariant) as client:
            models.append(client.model())
    assert [model.batch_invariant for model in models] == [False, True]
    assert models[0].fingerprint != models[1].fingerprint
    with pytest.raises(ringattn.InvalidInputError, match="--batch-invariant describes a model"):
        ringattn.LocalService(batch_invariant=True)
