"""Fetching, from a stand-in for the hub on loopback."""

import hashlib
import http.server
import json
import os
import re
import shutil
import threading
import urllib.parse
from pathlib import Path

import checkpoints as tiny
import pytest

import harness
import ringattn

OLD, NEW = "1" * 40, "2" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the folder `server.root / COMMIT` for each commit."""

    def do_GET(self):
        path = urllib.parse.unquote(self.path.partition("?")[0])
        found = re.search(r"/(resolve|tree|revision)/([^/]+)/?(.*)", path)
        kind, revision, name = found.groups() if found else ("revision", "main", "")
        commit = self.server.refs.get(revision, revision)
        folder = self.server.root / commit
        files = {
            str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()
        }
        tags = {file: hashlib.sha1(data).hexdigest() for file, data in files.items()}
        if kind == "resolve":
            body = files.get(name)
            self.server.sent.add(name)
            self.server.refs |= self.server.moves
        elif kind == "tree":
            tree = [
                {"type": "file", "path": f, "size": len(files[f]), "oid": tags[f]} for f in files
            ]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": file} for file in files]
            body = json.dumps({"id": "tiny/model", "sha": commit, "siblings": siblings}).encode()
        self.send_response(200 if files and body is not None else 404)
        if not files:
            self.send_header("X-Error-Code", "RevisionNotFound")
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{tags.get(name, commit)}"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.refs, server.moves, server.sent = tmp_path, {"main": NEW}, {}, set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "home/hub"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def fetch(*flags) -> Path:
    reply = harness.run("fetch", "tiny/model", *flags)
    assert reply.returncode == 0, reply.stderr
    return Path(reply.stdout.strip())


def test_it_fetches_what_the_files_refer_to_and_no_more(hub, monkeypatch):
    from sentence_transformers.sentence_transformer.modules import Dense

    folder = hub.root / NEW
    model = tiny.sentence_model(tiny.save_bert(hub.root / "base"))
    model.append(Dense(tiny.WIDTH, 8))
    model.save(str(folder), create_model_card=False)
    (folder / "model.safetensors").unlink()
    model[0].model.save_pretrained(folder, max_shard_size="40KB")
    renamed = {"2_Dense": "heads/dense [a]"}
    renamed |= {shard.name: f"part{i}.st" for i, shard in enumerate(folder.glob("model-*"))}
    for old, new in renamed.items():
        os.renames(folder / old, folder / new)
        for file in (folder / "modules.json", folder / "model.safetensors.index.json"):
            file.write_text(file.read_text().replace(old, new))
    unused = {"model-00001-of-00009.safetensors", "vocab.txt", "3_Old/model.safetensors"}
    for name in unused:
        tiny.write(folder / name, "unused")

    fetched = fetch()
    assert hub.sent.isdisjoint(unused)
    with tiny.serve(fetched) as client:
        tiny.assert_close(client.encode(tiny.TEXTS).values, model.encode(tiny.TEXTS))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert fetch() == fetched


def test_a_revision_is_resolved_once_and_reported(hub, monkeypatch):
    tiny.save_bert(hub.root / OLD, pooling_mode="cls")
    tiny.save_bert(hub.root / NEW, pooling_mode="max")
    hub.refs["v1"], hub.moves = OLD, {"v1": NEW}  # The tag moves while its files download.
    flags = ["--model", "tiny/model", "--revision", "v1", "--ranks", 2]
    with harness.serve(hub.root, *flags) as service:
        status = json.loads(harness.run("status", "--server", service.address, "--json").stdout)
        with ringattn.Client(service.address) as client:
            model = client.model()
    assert (status["model_revision"], model.revision, model.pooling) == (OLD, OLD, "cls")
    monkeypatch.setenv("RINGATTN_REVISION", OLD)
    assert fetch().name == OLD
    assert "has no revision 'v9'" in harness.run("fetch", "tiny/model", "--revision", "v9").stderr
    assert "is a folder" in harness.run("fetch", hub.root / OLD).stderr


@pytest.mark.parametrize("field", ["model_type", "hidden_act"])
def test_a_refusal_comes_before_the_weights(hub, field):
    tiny.edit(tiny.save_bert(hub.root / NEW) / "config.json", **{field: "mamba"})
    reply = harness.run("fetch", "tiny/model")
    assert (reply.returncode, f'{field} is "mamba"' in reply.stderr) == (2, True)
    assert "model.safetensors" not in hub.sent


def test_pickled_weights_are_left_there(hub):
    folder = tiny.save_bert(hub.root / NEW)
    shutil.move(folder / "model.safetensors", folder / "pytorch_model.bin")
    assert "save_pretrained" in harness.run("fetch", "tiny/model").stderr
    assert "pytorch_model.bin" not in hub.sent
