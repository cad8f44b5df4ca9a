"""A FASTA file gives a sequence for each record, however it was saved."""

import gzip
import re

import numpy as np
import pytest

from harness import assert_refused, run_json
from ringattn import InvalidInputError
from ringattn._cli.inputs import Texts
from ringattn._files.corpus import read_corpus

CLEAN = ">chr1 the first\nACGTAC\nGTNN\n>007\nMKV*\n"
RECORDS = [("chr1", "ACGTACGTNN"), ("007", "MKV*")]
SAVED = {
    "clean.fa": CLEAN.encode(),
    "upper.FASTA": CLEAN.rstrip().encode(),
    "packed.fna.gz": gzip.compress(CLEAN.encode()),
    "notepad.fasta": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.fa": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "mac.fa": CLEAN.replace("\n", "\r").encode(),
    "masked.fa": CLEAN.replace("ACGTAC", "ACgtac").encode(),
    "pasted.faa": b"\n; Note\n > chr1\tthe first\nACG TAC \n\n  GT\tNN\n\n>007\n;more\nMKV*\n\n",
}


def read(path, **options):
    return [(item.id, item.content) for item in read_corpus(path, "text", None, None, **options)]


@pytest.mark.parametrize("name", SAVED)
def test_every_form_gives_the_same_records(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(tmp_path / name) == RECORDS
    assert [(item.id, item.content) for item in Texts([tmp_path / name]).read()] == RECORDS


@pytest.mark.parametrize(
    ("text", "warns"),
    [(CLEAN, True), ("; Note\n> p1\n\nMKV", True), ("> Shall we?\nYes, at once.", False)],
)
def test_fasta_under_another_name_gets_a_warning(text, warns, tmp_path, caplog):
    (tmp_path / "a.txt").write_text(text)
    assert [item.content for item in Texts([tmp_path / "a.txt"]).read()] == [text.rstrip()]
    assert ("--corpus-format fasta" in caplog.text) == warns


def test_fasta_that_is_taken_for_json_names_the_flag(tmp_path):
    (tmp_path / "a.txt").write_text(CLEAN)
    with pytest.raises(InvalidInputError, match="--corpus-format fasta"):
        read(tmp_path / "a.txt")


def test_an_empty_file_is_no_sequence(tmp_path):
    (tmp_path / "a.fa").touch()
    with pytest.raises(InvalidInputError, match="is empty"):
        list(Texts([tmp_path / "a.fa"]).read())


def test_the_whole_header_can_be_the_id(tmp_path):
    (tmp_path / "a").write_text(CLEAN)
    assert read(tmp_path / "a", kind="fasta", id_field="description")[0][0] == "chr1 the first"


def test_a_text_with_the_same_suffix_stays_one_text(tmp_path):
    (tmp_path / "train.fa").write_text("سرد\nبرف\n")
    assert [item.content for item in Texts([tmp_path / "train.fa"]).read()] == ["سرد\nبرف"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("ACGT\n>a\nACGT\n", "is not FASTA: it starts with 'ACGT'"),
        ("@read\nACGT\n+\nIIII\n", "is not FASTA: it starts with '@read'"),
        (">a\n>b\nACGT\n", "record 1 has no sequence"),
        (">a\nAC\n>\nACGT\n", "record 2 has no name"),
        (">a\nACGT>b\nACGT\n", "record 1: position 5 is '>'"),
        (">a\n1 acgt\n", "record 1: position 1 is '1'"),
    ],
)
def test_a_broken_file_names_its_fault(text, cause, tmp_path):
    (tmp_path / "a.fa").write_text(text)
    with pytest.raises(InvalidInputError, match=re.escape(cause)):
        read(tmp_path / "a.fa")


def test_the_command_keeps_the_names(service, client, tmp_path):
    (tmp_path / "a.fa").write_text(">empty\n" + CLEAN)
    assert_refused(service.run("encode", tmp_path / "a.fa"), "record 1 has no sequence")
    reply = service.run_json("encode", tmp_path / "a.fa", "--text", "More.", "--skip-bad")
    assert reply["ids"] == ["chr1", "007", "--text number 1"]
    want = client.encode([*(text for _, text in RECORDS), "More."])
    np.testing.assert_allclose(reply["embeddings"], want, atol=1e-6)


def test_a_pipe_keeps_the_names(service):
    flags = ["--corpus", "-", "--corpus-format", "fasta"]
    reply = run_json("encode", *flags, "--server", service.address, stdin=CLEAN)
    assert reply["ids"] == ["chr1", "007"]
