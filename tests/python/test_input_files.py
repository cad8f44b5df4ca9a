"""Files as people save them read like clean ones, and broken ones are named."""

import codecs
import gzip
import json
import os
import re
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from ringattn import InvalidInputError
from ringattn._files.corpus import read_corpus, read_ids
from ringattn._files.tensors import Layout, read_tensors, write_tensors
from ringattn._files.text import read_text
from ringattn._sdk.plugin import read_plugin_config, to_plugin_config

SAVERS = {
    "utf-8": lambda text: text.encode(),
    "final-newline": lambda text: text.encode() + b"\n",
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: (text + "\n").replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "cr-crlf": lambda text: text.replace("\n", "\r\r\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "powershell": lambda text: (text + "\n").replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16-unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "input"


def refused(cause):
    return pytest.raises(InvalidInputError, match=re.escape(cause))


@pytest.mark.parametrize("saver", SAVERS)
def test_every_way_of_saving_reads_the_same(file, saver):
    text = "Un café coûte 3 €.\n\n“Vraiment?”"
    file.write_bytes(SAVERS[saver](text))
    assert read_text(file) == text
    file.write_bytes(SAVERS[saver]("[101, 102]\n\n [7.0]"))
    assert [item[:2] for item in read_ids(file)] == [
        (f"{file}, line 1", [101, 102]),
        (f"{file}, line 3", [7]),
    ]
    file.write_bytes(SAVERS[saver]('\n{"id": 1, "text": "Un café"}\n \n"3 €"\n{"text": [101, 7]}'))
    assert [item[:2] for item in read_corpus(file, "text", None, None)] == [
        (f"{file}, line 2", "Un café"),
        (f"{file}, line 4", "3 €"),
        (f"{file}, line 5", [101, 7]),
    ]
    file.write_bytes(SAVERS[saver]('{\n"num_heads": 2\n}'))
    assert read_plugin_config(file) == {"num_heads": 2}


def test_a_guessed_encoding_is_announced_and_can_be_overridden(file, caplog):
    file.write_bytes("привет".encode("cp1251"))
    assert read_text(file) == "привет"
    assert "read as cp1251" in caplog.text
    assert read_text(file, "cp1252") == "ïðèâåò"


@pytest.mark.parametrize("text", ["naïve résumé ÀÉÎÕÜ", "°C", "éééééé", "%PDF-1.7 starts a PDF."])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_odd_but_valid_text_is_read_as_it_is(file, text, encoding):
    file.write_text(text, encoding)
    assert read_text(file) == text


@pytest.mark.parametrize("saver", SAVERS)
def test_a_long_file_may_leave_ascii_late(file, saver):
    text = "A plain line.\n" * 10_000 + "Un café coûte 3 €, ou deux.\n" * 10_000 + "Fin."
    file.write_bytes(SAVERS[saver](text))
    assert read_text(file) == text


def test_a_bad_byte_far_into_a_file_is_named(file):
    file.write_bytes("Un thé.\n".encode() * 10_000 + "é".encode()[:1])
    with refused("line 10001: byte 0xc3 is not valid UTF-8"):
        read_text(file)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("é\n".encode() + b"\xff", "--encoding"),
        (b"caf\xe9\n" + "é".encode(), "only in part valid UTF-8"),
        ("今天天气很好，我们去公园散步吧。".encode("gbk"), "--encoding"),  # noqa: RUF001
        ("Un café,\nun thé".encode()[:-1], "line 2: byte 0xc3 is not valid UTF-8"),
        (gzip.compress(b"abc" * 100, mtime=0)[:-9], "cannot read"),
        ("abc".encode("utf-16")[:-1], "not valid UTF-16"),
        (b"%PDF-1.7", "not plain text"),
        (b"ab\0\0\0\0cd", "not plain text"),
    ],
)
def test_what_is_not_text_is_refused(file, data, cause):
    file.write_bytes(data)
    with refused(cause):
        read_text(file)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("[1, 2", "line 2, column 6: not valid JSON"),
        ("7", "line 2: 7 is not an array"),
        ("[1.5]", "line 2: 1.5 is not a token id"),
        ("[true]", "line 2: true is not a token id"),
        ("[NaN]", "line 2: NaN is not a token id"),
        ("[[1]]", "line 2: [1] is not a token id"),
    ],
)
def test_a_bad_line_of_ids_is_named(file, line, cause):
    file.write_text(f"[1]\n{line}\n")
    with refused(cause):
        list(read_ids(file))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "a', "line 2, column 10: not valid JSON"),
        ('{"Text": "a"}', "line 2: there is no 'text' field among ['Text']"),
        ('{"text": null}', "line 2: 'text' is null"),
        ('{"text": "a", "text": "b"}', "line 2: not valid JSON: 'text' appears twice"),
        ('{"text": ["a"]}', 'line 2: "a" is not a token id'),
        ("7", "line 2: 7 is not an object"),
    ],
)
def test_a_bad_record_is_named(file, line, cause):
    file.write_text(f'{{"text": "fine"}}\n{line}\n')
    with refused(cause):
        list(read_corpus(file, "text", None, None))


def test_a_corpus_is_read_a_record_at_a_time(file):
    file.write_text((json.dumps({"text": "word " * 200}) + "\n") * 4000)
    tracemalloc.start()
    count = sum(1 for _ in read_corpus(file, "text", None, None))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 4000
    assert peak < file.stat().st_size / 10


def test_ids_may_be_one_json_array_of_arrays(file):
    file.write_text(json.dumps([[1, 2], [3]], indent=2))
    assert [item.content for item in read_ids(file)] == [[1, 2], [3]]


def test_plugin_flags_may_be_integers_as_in_the_plugin():
    config = to_plugin_config({"remove_padding": 0, "sage_attn": 1, "cp_group": [2, 0]})
    assert config.HasField("remove_padding")
    assert (config.remove_padding, config.sage_attn, config.cp_group) == (False, True, [2, 0])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"num_head": 2}', "unknown plugin field 'num_head'. Did you mean 'num_heads'?"),
        ('{"num_heads": 2.5}', "num_heads is 2.5"),
        ('{"num_heads": 4294967296}', "num_heads cannot be 4294967296"),
        ('{"q_scaling": "big"}', "q_scaling is 'big'"),
        ('{"remove_padding": 2}', "remove_padding is 2"),
        ('{"cp_group": [0, "x"]}', "cp_group is 'x'"),
        ('{"cp_size": 1, "cp_size": 2}', "'cp_size' appears twice"),
        ('{"q_scaling": null}', "q_scaling is None"),
        ("", "is empty"),
        ("[]", "one JSON object"),
        ('{\n"type_id": }', "line 2, column 12"),
    ],
)
def test_a_bad_plugin_field_is_named(file, text, cause):
    file.write_text(text)
    with refused(cause):
        read_plugin_config(file)


def test_tensor_files_agree_with_the_safetensors_package(file, tmp_path):
    tensors = {
        "odd": np.arange(3, dtype=np.float16),
        "wide": np.arange(6, dtype=np.float32).reshape(2, 3),
        "empty": np.zeros((0, 4), np.float32),
    }
    safetensors.numpy.save_file(tensors, file, metadata={"format": "pt"})
    with write_tensors(tmp_path / "copy") as writer:
        raw = read_tensors(file)
        writer.begin({name: tensor.layout for name, tensor in raw.items()})
        for name, tensor in raw.items():
            writer.write(name, 0, tensor.data)
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "copy"), tensors)


def test_a_tensor_file_may_be_a_pipe_or_larger_than_memory(file):
    out, into = os.pipe()
    with open(out), open(into, "wb") as pipe:
        pipe.write(safetensors.numpy.save({"q": np.array([1, 2], np.uint8)}))
        pipe.close()
        assert read_tensors(Path(f"/dev/fd/{out}"))["q"].data == b"\1\2"
    with write_tensors(file) as writer:  # Almost all of it is a hole.
        writer.begin({"q": Layout("BF16", (1 << 39,))})
        writer.write("q", (1 << 40) - 2, b"\x80\x3f")
    assert read_tensors(file)["q"].data[-4:] == b"\0\0\x80\x3f"
    file.unlink()


def test_a_tensor_file_cut_anywhere_is_refused(file):
    whole = safetensors.numpy.save({"q": np.ones(4, np.float32), "k": np.ones(4, np.float32)})
    for size in range(len(whole)):
        file.write_bytes(whole[:size])
        with refused("is cut off"):
            read_tensors(file)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shape": [3]}, "invalid shape, data type, or offset"),
        ({"shape": [-2, -1]}, "integer `-2`"),
        ({"shape": [2**62, 2**62]}, "overflow"),
        ({"dtype": "F31"}, "unknown variant `F31`"),
        ({"dtype": "C64", "shape": [1]}, "'k' has the unknown dtype C64"),
        ({"data_offsets": None}, "invalid type: null"),
        ({"data_offsets": [4, 12]}, "invalid offset for tensor `k`"),
        ({"shape": [1], "data_offsets": [12, 16]}, "invalid offset for tensor `k`"),
        ({"shape": [1], "data_offsets": [8, 12]}, "file not fully covered"),
    ],
)
def test_an_inconsistent_tensor_file_is_refused(file, change, cause):
    q = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"q": q, "k": q | {"data_offsets": [8, 16]} | change}).encode()
    file.write_bytes(struct.pack("<Q", len(header)) + header + bytes(16))
    with refused(cause):
        read_tensors(file)


def test_a_failed_write_keeps_the_old_file_and_leaves_no_draft(file, tmp_path):
    file.write_text("old")

    def fail_midway():
        with write_tensors(file) as writer:
            writer.begin({})
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_midway()
    assert list(tmp_path.iterdir()) == [file]
    assert file.read_text() == "old"


def test_a_killed_writer_leaves_no_draft(file, tmp_path):
    script = f"""
import os, pathlib, signal, ringattn._files.output as output
with output.write_whole(pathlib.Path("{file}")):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-P", "-c", script]).returncode == -9
    assert list(tmp_path.iterdir()) == []


def test_a_mark_within_a_line_is_kept_and_a_text_may_begin_like_an_archive(file):
    text = 'PAR1 is a receptor: "\ufeffcat"'
    file.write_bytes(text.encode())
    assert read_text(file) == text


def test_a_file_that_lacks_the_mark_of_its_named_encoding_is_refused(file):
    file.write_bytes("cat".encode("utf-16-le"))
    with pytest.raises(InvalidInputError, match="BOM"):
        read_text(file, "utf-16")


def test_an_overwritten_file_stays_private(file):
    file.write_bytes(b"old")
    file.chmod(0o600)
    with write_tensors(file):
        pass
    assert (file.stat().st_mode & 0o777, file.read_bytes() != b"old") == (0o600, True)
