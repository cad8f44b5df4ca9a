"""Pairs in which both texts pass the model's limit."""

import checkpoints as tiny
import pytest
import tokenizers

from ringattn._sdk.text import TextTokenizer
from ringattn.v1 import ringattn_pb2 as pb


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("save", "limit"), [(tiny.save_wordpiece, 32), (tiny.save_bpe, 33)])
def test_they_are_cut_as_the_library_cuts_them(tmp_path, save, limit, side):
    save(tmp_path)
    saved = (tmp_path / "tokenizer.json").read_bytes()
    ours = TextTokenizer(pb.Model(max_tokens=limit), {"tokenizer.json": saved})
    ours = ours.reversed() if side == "left" else ours
    theirs = tokenizers.Tokenizer.from_buffer(saved)
    theirs.enable_truncation(limit, direction=side)
    text = "a quick brown fox jumps over the lazy dog " * 10
    for first, second in (60, 60), (60, 150), (150, 60), (5, 150), (400, 400):
        pair = text[:first], text[-second:]
        got, want = ours.cut_pair(*ours.tokenize([pair], "", True)), theirs.encode(*pair)
        for name in "ids", "type_ids", "offsets", "sequence_ids":
            assert getattr(got, name) == getattr(want, name)
        assert len(got.overflowing) < 20  # And not one for each two pieces of the texts.
