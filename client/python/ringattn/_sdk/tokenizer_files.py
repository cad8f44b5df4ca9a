"""Turns a checkpoint's tokenizer files into one tokenizer and its settings.

The rules for that are transformers', and are not repeated here. Running them takes seconds, so the
outcome is kept in the user's cache, under a hash of all that went into it.
"""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import tokenizers
from tokenizers import normalizers

from .._errors import Error
from .._files.output import write_whole

_SCRIPT = Path(__file__).with_name("tokenizer_export.py")
_VOCABULARIES = {"tokenizer.json", "vocab.txt", "vocab.json"}
_VOCABULARIES |= {"sentencepiece.bpe.model", "spiece.model", "tokenizer.model"}
# All that AutoTokenizer takes from config.json. It would refuse some authors' other fields.
_CONFIG_FIELDS = ("model_name", "model_type", "tokenizer_class", "transformers_version")


@dataclasses.dataclass(frozen=True)
class Rules:
    """What tokenizer_export.py writes."""

    backend: str
    """A tokenizer.json."""
    cuts_left: bool = False
    gives_token_types: bool = False
    splits_special_tokens: bool = False
    sanitizes_chats: bool = False
    special_tokens: dict[str, str] = dataclasses.field(default_factory=dict)
    special_ids: list[int] = dataclasses.field(default_factory=list)
    chat_template: str | None = None

    def parse(self, lowercase: bool) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self.backend)
        # The file keeps whatever its author's last script set. MiniLM's pads and cuts to 128.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = self.splits_special_tokens
        if lowercase:  # As a normaliser, it leaves special tokens and offsets as they are.
            rest = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
        return tokenizer


def has_vocabulary(files: Mapping[str, bytes]) -> bool:
    return not _VOCABULARIES.isdisjoint(files)


def load_rules(files: Mapping[str, bytes], model_name: str) -> Rules:
    if "config.json" not in files:  # The service is of a release that sent nothing else.
        return Rules(files["tokenizer.json"].decode())
    config = json.loads(files["config.json"])
    kept = {name: config[name] for name in _CONFIG_FIELDS if name in config}
    files = {**files, "config.json": json.dumps(kept).encode()}
    cached = _cache_file(files)
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Rules(**json.loads(cached.read_bytes()))
    exported = _export(files, model_name)
    with contextlib.suppress(OSError, Error):  # A home that cannot be written only costs time.
        cached.parent.mkdir(parents=True, exist_ok=True)
        with write_whole(cached) as file:
            file.write(exported)
    return Rules(**json.loads(exported))


def _cache_file(files: Mapping[str, bytes]) -> Path:
    parts = [_SCRIPT.read_bytes()]
    parts += [importlib.metadata.version(name).encode() for name in ("transformers", "tokenizers")]
    for name in sorted(files):
        parts += [name.encode(), files[name]]
    key = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "ringattn", "tokenizers", f"{key}.json")


def _export(files: Mapping[str, bytes], model_name: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="ringattn-") as scratch:
        folder, output = Path(scratch, "model"), Path(scratch, "rules.json")
        folder.mkdir()
        for name, content in files.items():
            (folder / Path(name).name).write_bytes(content)
        done = subprocess.run(
            [sys.executable, "-P", _SCRIPT, folder, output],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode == 0:
            return output.read_bytes()
    cause = done.stderr.strip().rpartition("\n")[2]
    raise Error(f"the tokenizer of {model_name} cannot be loaded, so it takes only ids: {cause}")
