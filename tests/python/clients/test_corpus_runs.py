"""`ringattn encode` on a corpus: its outputs, bad records, and resuming."""

import json
import logging
import shutil
import subprocess
import threading
from pathlib import Path

import grpc
import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors import safe_open
from typer.testing import CliRunner

import ringattn
import scripted
from harness import COMMAND, background, wait_for
from ringattn._cli import app, console
from ringattn._files import progress
from ringattn._sdk import corpus, encode

SAMPLES = Path(__file__).parent / "samples"
IDS = [f"doc {n}" for n in range(10)]
VECTORS = [[n, 1] for n in range(10)]
ORIGIN = {"model": "scripted", "revision": "abc", "fingerprint": "1"}


@pytest.fixture
def fake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(encode, "_GROUP_ITEMS", 2)
    monkeypatch.setattr(corpus, "_PART_INPUTS", 4)
    records = [json.dumps({"key": key, "text": [n]}) for n, key in enumerate(IDS)]
    Path("in.jsonl").write_text("\n".join(records))
    with scripted.running() as service:
        yield service


def arguments(fake, *flags):
    return ["encode", "--server", fake.address, "--corpus", "in.jsonl", *flags]


def run(fake, *flags):
    return CliRunner().invoke(app, arguments(fake, *flags), catch_exceptions=False).stdout


def load(name):
    """The ids, the vectors and the model's description, each read by the format's own library."""
    sidecar = Path(f"{name}.meta.json")
    about = json.loads(sidecar.read_text()) if sidecar.exists() else {}
    ids = about.pop("ids", None)
    assert about.pop("version", 1) == 1
    if name.endswith(".npy"):
        return ids, np.load(name).tolist(), about
    if name.endswith(".safetensors"):
        with safe_open(name, "numpy") as file:
            return ids, file.get_tensor("embeddings").tolist(), file.metadata()
    if name.endswith(".parquet"):
        table = pq.read_table(name)
        rows = table.to_pylist()
        about = {key.decode(): value.decode() for key, value in table.schema.metadata.items()}
    else:
        rows = list(map(json.loads, Path(name).read_text().splitlines()))
    assert all(list(row) == ["id", "embedding"] for row in rows)
    return [row["id"] for row in rows], [row["embedding"] for row in rows], about


def fail_after_seven_rows(fake, *flags):
    def fail(request, context):
        yield fake.rows(request, 0, 3)
        context.abort(grpc.StatusCode.INTERNAL, "broken")

    fake.script = [lambda request, context: (), fail]
    with pytest.raises(ringattn.Error, match="broken"):
        run(fake, *flags)
    fake.requests.clear()


def sent(fake):
    return [sequence.ids[0] for request in fake.requests for sequence in request.sequences]


@pytest.mark.parametrize("name", ["o.safetensors", "o.parquet", "o.npy", "o.jsonl"])
def test_a_resumed_run_sends_the_rest_and_writes_what_the_suffix_says(fake, name):
    fail_after_seven_rows(fake, "--id-field", "key", "-o", name)
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", f"{name}.progress"]
    run(fake, "--id-field", "key", "-o", name, "--resume")
    assert (sent(fake), load(name)) == ([7, 8, 9], (IDS, VECTORS, ORIGIN))
    assert not Path(f"{name}.progress").exists()
    run(fake, "-o", name, "--resume")  # With nothing to resume, and no ids of its own.
    places = list(range(10)) if name in ("o.parquet", "o.jsonl") else None
    assert load(name) == (places, VECTORS, ORIGIN)


def test_another_programs_file_is_not_taken_for_stale_ids(fake):
    (notes := Path("o.safetensors.meta.json")).write_text('{"version": 1, "model": "mine"}')
    run(fake, "-o", "o.safetensors")
    assert notes.exists()


def test_a_killed_run_resumes_and_a_live_one_is_left_alone(fake):
    over = threading.Event()

    def stall(request, context):
        yield fake.rows(request, 0, 6)
        over.wait(progress._SAVE_SECONDS + 0.2)
        for row in 6, 7:  # On a slow machine, the first rows may be read late.
            yield fake.rows(request, row, row + 1)
            if not Path("o.npy.progress").exists():
                over.wait(progress._SAVE_SECONDS + 0.2)
        over.wait(120)

    fake.script = [stall]
    with background([*COMMAND, *arguments(fake, "-o", "o.npy")], Path("log")) as process:
        try:
            wait_for(Path("o.npy.progress").exists, "the progress file")
            with pytest.raises(ringattn.InvalidInputError, match="another command is writing"):
                run(fake, "-o", "o.npy", "--resume")
        finally:
            process.kill()
            over.set()
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "log", "o.npy.progress"]
    fake.requests.clear()
    run(fake, "-o", "o.npy", "--resume")
    assert (min(sent(fake)) >= 6, load("o.npy")[1]) == (True, VECTORS)


def edit(name, old, new):
    Path(name).write_bytes(Path(name).read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (lambda fake: edit("in.jsonl", b"[2]", b"[3]"), [], "the input has changed"),
        (lambda fake: edit("in.jsonl", b"[9]}", b'[9]}\n{"text": [1]}'), [], "input has changed"),
        (lambda fake: setattr(fake, "model", 2), [], "the model is not"),
        (lambda fake: None, ["--pooling", "cls"], "--pooling has changed"),
        (lambda fake: Path("p").write_text("[1]"), ["--prefix-ids", "p"], "-ids has changed"),
        (lambda fake: edit("o.npy.progress", b'"version": 1', b'"version": 2'), [], "version 2"),
        (lambda fake: edit("o.npy.progress", b'"rows": 10', b'"rows": 11'), [], "damaged"),
    ],
)
def test_a_run_that_would_differ_is_not_resumed(fake, change, flags, cause):
    fail_after_seven_rows(fake, "-o", "o.npy")
    change(fake)
    before = Path("o.npy.progress").read_bytes()
    with pytest.raises(ringattn.InvalidInputError, match=cause):
        run(fake, "-o", "o.npy", "--resume", *flags)
    assert (sent(fake), Path("o.npy.progress").read_bytes()) == ([], before)
    run(fake, "-o", "o.npy", *flags)
    assert sent(fake)[:2] == [0, 1]
    assert not Path("o.npy.progress").exists()


def test_a_new_model_ends_a_run_which_the_old_one_can_finish(fake):
    def change(request, context):
        yield fake.rows(request)
        fake.model = 2
        context.abort(grpc.StatusCode.UNAVAILABLE, "restarting")

    fake.script = [change]
    with pytest.raises(ringattn.Error, match="changed its model during the run"):
        run(fake, "-o", "o.npy")
    fake.model = 1
    fake.requests.clear()
    run(fake, "-o", "o.npy", "--resume")
    assert (sent(fake), load("o.npy")[1]) == ([*range(4, 10)], VECTORS)


def test_forgetting_to_resume_loses_nothing_at_first(fake):
    def fail(request, context):
        yield fake.rows(request, 0, 1)
        context.abort(grpc.StatusCode.INTERNAL, "broken")

    fail_after_seven_rows(fake, "-o", "o.npy")
    fake.script = [fail]
    with pytest.raises(ringattn.Error, match="broken"):
        run(fake, "-o", "o.npy")
    fake.requests.clear()
    run(fake, "-o", "o.npy", "--resume")
    assert sent(fake) == [7, 8, 9]


def test_version_1_of_the_stored_formats_still_holds(fake):
    shutil.copy(SAMPLES / "version-1.npy.progress", "o.npy.progress")
    run(fake, "--id-field", "key", "-o", "o.npy", "--resume")
    assert (sent(fake), load("o.npy")[1]) == ([7, 8, 9], VECTORS)
    assert Path("o.npy.meta.json").read_text() == (SAMPLES / "version-1.npy.meta.json").read_text()


@pytest.mark.parametrize("name", ["o.safetensors", "o.parquet"])
def test_skipped_records_are_listed_and_the_rest_keep_their_places(fake, name):
    edit("in.jsonl", b"[1]}", b"[1")
    edit("in.jsonl", b"[2]", b"[2, 2, 2, 2, 2, 2, 2, 2, 2]")
    with pytest.raises(ringattn.InvalidInputError, match="line 2"):
        run(fake, "-o", name)
    fail_after_seven_rows(fake, "-o", name, "--skip-bad")
    report = json.loads(run(fake, "-o", name, "--skip-bad", "--resume", "--json"))
    assert [cause[:16] for cause in report["skipped"]] == ["in.jsonl, line 2", "in.jsonl, line 3"]
    assert report["input_lengths"] == [1] * 8
    kept = [0, *range(3, 10)]
    assert load(name)[:2] == (kept, [VECTORS[n] for n in kept])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-o", "o.csv"], r"name a \.safetensors, \.parquet"),
        (["--resume"], "--resume needs -o"),
        (["--id-field", "key"], "--id-field needs -o"),
        (["-o", "o.npy", "--return-tokens"], "--return-tokens needs"),
        (["-o", "o.npy", "--skip-bad", "--field", "absent"], "every input was skipped"),
        (["-o", "o.npy", "--skip-bad", "--prompt-name", "absent"], "unknown prompt"),
    ],
)
def test_flags_that_cannot_be_obeyed_are_refused(fake, flags, cause):
    with pytest.raises(ringattn.InvalidInputError, match=cause):
        run(fake, *flags)
    assert [path.name for path in Path().iterdir()] == ["in.jsonl"]


def test_a_link_does_not_leave_old_ids_beside_its_file(fake):
    run(fake, "--id-field", "key", "-o", "v1.npy")
    Path("latest.npy").symlink_to("v1.npy")
    run(fake, "--skip-bad", "-o", "latest.npy")
    assert json.loads(Path("latest.npy.meta.json").read_text())["ids"] == list(range(10))
    assert not Path("v1.npy.meta.json").exists()


def test_tokens_go_beside_an_array(fake):
    run(fake, "--return-tokens", "--json", "-o", "out.npy")
    about = json.loads(Path("out.npy.meta.json").read_text())
    assert (about["token_ids"], about["token_offsets"]) == (list(range(10)), [[0, 0]] * 10)


@pytest.mark.parametrize(
    "flags",
    [
        ["--corpus", "-", "-o", "in.jsonl"],
        ["--text", "a", "--token-file", "token", "-o", "token"],
        ["--text", "a", "-o", "model.safetensors"],
    ],
)
def test_no_file_that_the_command_reads_is_replaced(fake, flags):
    for name in "token", "model.safetensors":
        Path(name).write_text("precious")
    before = Path(flags[-1]).read_bytes()
    with Path("in.jsonl").open() as file:
        command = [*COMMAND, "encode", "--model", ".", *flags]
        reply = subprocess.run(command, stdin=file, capture_output=True, text=True)
    assert (reply.returncode, "is also an input" in reply.stderr) == (2, True)
    assert Path(flags[-1]).read_bytes() == before


def test_the_output_is_written_although_the_standard_streams_are_closed(fake):
    command = [*COMMAND, *arguments(fake, "--json", "-o", "out.npy")]
    subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", *command], check=True)
    assert np.load("out.npy").tolist() == VECTORS


def test_an_unknown_encoding_is_not_skipped_as_a_bad_input(fake):
    with pytest.raises(ringattn.InvalidInputError, match="unknown encoding 'bogus'"):
        run(fake, "--skip-bad", "--encoding", "bogus")


def test_a_files_name_cannot_add_a_line_to_the_log(fake):
    command = [*COMMAND, *arguments(fake, "--skip-bad", "a\nwarning: b\x1b[2J")]
    reply = subprocess.run(command, capture_output=True, text=True, check=True)
    assert r"cannot read a\nwarning: b\x1b[2J:" in reply.stderr.splitlines()[0]


def test_a_logged_traceback_is_indented(capsys):
    error = ValueError("a\nwarning: b")
    record = logging.makeLogRecord(
        {"msg": "failed:", "levelno": logging.WARNING, "exc_info": (ValueError, error, None)}
    )
    console._Handler().emit(record)
    assert capsys.readouterr().err == "warning: failed:\n  ValueError: a\n  warning: b\n"


def test_a_name_that_a_spreadsheet_would_run_is_quoted():
    plain = ["a=b", "-", "-12", "--text number 1", "007"]
    assert list(map(console.cell, plain)) == plain
    for name in "=1+1", "@SUM(1)", "+A1", "-1+1", " =1", "a\tb":
        assert console.cell(name) == repr(name)
