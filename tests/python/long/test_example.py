"""The worked example of docs/long-context.md, run as it is written."""

import re
import shlex
from pathlib import Path

import numpy as np

import harness
import language

PAGE = Path(__file__).parents[3] / "docs/long-context.md"


def test_the_worked_example(lm_service, mixtral, mixtral_folder, tmp_path, monkeypatch, capsys):
    from transformers import AutoTokenizer

    section = PAGE.read_text().split("## A worked example")[1].split("\n## ")[0]
    section = section.replace("127.0.0.1:50051", lm_service.address)
    fasta, serve, commands, reading, sdk = re.findall(r"```\w*\n(.*?)```", section, re.DOTALL)
    assert serve == "ringattn serve --model MODEL --http 127.0.0.1:8000\n"
    monkeypatch.chdir(tmp_path)
    Path("region.fa").write_text(fasta)
    for command in commands.splitlines():
        reply = harness.run(*shlex.split(command)[1:])
        assert reply.returncode == 0, reply.stderr
    exec(reading, {})
    printed = dict(line.rsplit(" ", 1) for line in capsys.readouterr().out.splitlines())
    exec(sdk, results := {})

    ids = AutoTokenizer.from_pretrained(mixtral_folder)(fasta.split()[1::2]).input_ids
    reference, variant = (language.logprobs(mixtral, [each]) for each in ids)
    assert ids[0] != ids[1]
    np.testing.assert_allclose(results["reference"], reference, atol=1e-4)
    np.testing.assert_allclose(results["variant"], variant, atol=1e-4)
    first, second = results["vectors"] / np.linalg.norm(results["vectors"], axis=1, keepdims=True)
    want = {
        "cosine": first @ second,
        "perplexity": np.exp(-reference[1:].mean()),
        "log-likelihood ratio": variant.sum() - reference.sum(),
    }
    assert list(printed) == list(want)
    np.testing.assert_allclose(list(map(float, printed.values())), list(want.values()), rtol=1e-3)
