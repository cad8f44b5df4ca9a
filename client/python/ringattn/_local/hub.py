"""Finds a checkpoint: a folder as it is, or one commit of a name on the Hugging Face hub."""

import contextlib
import glob
import hashlib
import json
import os
import posixpath
import re
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .._errors import Error, InvalidInputError
from .daemon import find_program

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_OF_THE_WHOLE = ["modules.json", "config_sentence_transformers.json"]
_OF_THE_MODEL = ["config.json", "adapter_config.json", _INDEX]
_OF_THE_MODULE = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_OF_THE_TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
_OF_THE_TOKENIZER += ["added_tokens.json", "chat_template.jinja"]
_VOCABULARIES = ["vocab.txt", "vocab.json", "merges.txt"]  # In place of a tokenizer.json.
_VOCABULARIES += ["spiece.model", "sentencepiece.bpe.model", "tokenizer.model"]


def find_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Path:
    """An adapter that was saved alone comes in one folder with the model that it adapts."""
    folder = _find(os.fspath(model), revision)
    if not _is_adapter_alone(folder):
        return folder
    adapter = _read(folder / "adapter_config.json")
    base = adapter.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise InvalidInputError(f"{folder}/adapter_config.json has no base_model_name_or_path")
    return _join(_find(base, adapter.get("revision")), folder)


def public_name(model: str | os.PathLike[str]) -> str:
    """What clients are told: the hub's name, or the folder's without its path."""
    if not os.path.isdir(path := os.path.expanduser(model)):
        return os.fspath(model)
    folder = Path(os.path.abspath(path))
    cached = re.search(r"/models--([^/]+)/snapshots/[^/]+$", str(folder))
    return cached[1].replace("--", "/") if cached else folder.name or "model"


def _find(name: str, revision: str | None) -> Path:
    folder = os.path.expanduser(name)
    if os.path.isdir(folder):
        if revision is not None:
            raise InvalidInputError(f"--revision is for a name on the hub, and {name} is a folder")
        return Path(folder)
    if os.path.exists(folder):
        raise InvalidInputError(f"the model {name} is a file. Give the checkpoint's folder.")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InvalidInputError(f"the model folder {name!r} does not exist")
    if revision == "":
        raise InvalidInputError("--revision is empty, and must be a branch, a tag or a commit")
    return _download(name, revision)


def _read(file: Path, kind: type = dict) -> Any:
    """What is missing or broken is empty here. The worker names the fault."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if isinstance(document := json.loads(file.read_bytes()), kind):
            return document
    return kind()


def _is_adapter_alone(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists() and not (folder / "config.json").exists()


def _download(name: str, revision: str | None) -> Path:
    """Follows the checkpoint's own files, since repositories hold other copies of the weights."""
    described = _OF_THE_MODEL + _OF_THE_MODULE + _OF_THE_TOKENIZER
    first = _OF_THE_WHOLE + described
    root = _fetch(name, revision, first)

    def fetch(folders: Iterable[str], files: Iterable[str]) -> None:
        paths = (posixpath.normpath(f"./{folder}/{file}") for folder in folders for file in files)
        if missing := [path for path in paths if not (root / path).exists()]:
            # The commit, wherever the branch has moved since. The hub's client warns if no path
            # matches, so those that it already has are named again.
            _fetch(name, root.name, first + missing)

    modules = [each for each in _read(root / "modules.json", list) if isinstance(each, dict)]
    inner, *later = [str(module.get("path") or "") for module in modules] or [""]
    model = root / inner
    if model != root:
        fetch([inner], described)
    if not (model / "tokenizer.json").exists():
        fetch([inner], _VOCABULARIES)
    fetch(later, ["config.json"])
    if not _is_adapter_alone(model):
        _check(root)
        chosen = str(_read(model / "config.json").get("transformers_weights") or _WEIGHTS)
        fetch([inner], [chosen])
        index = _INDEX if chosen == _WEIGHTS and not (model / _WEIGHTS).exists() else chosen
        if not (model / index).exists():
            raise InvalidInputError(
                f"{name} has no {chosen}, and pickled weights are never read. "
                "Convert them with transformers' save_pretrained."
            )
        if index.endswith(".json"):
            shards = _read(model / index).get("weight_map")
            fetch([inner], set(map(str, shards.values())) if isinstance(shards, dict) else [])
    if (model / "adapter_config.json").exists():
        fetch([inner], ["adapter_model.safetensors"])
    fetch(later, [_WEIGHTS])
    return root


def _check(folder: Path) -> None:
    """Asks the worker whether it would refuse the checkpoint, before its weights are fetched."""
    try:
        worker = find_program("ringattn-worker")
    except Error:  # A client's install may fetch for other hosts.
        return
    plain = {name: value for name, value in os.environ.items() if not name.startswith("RINGATTN_")}
    command = [worker, "--check-model", "--model", os.fspath(folder)]
    done = subprocess.run(command, env=plain, capture_output=True, text=True, errors="replace")
    if done.returncode == 2:
        raise InvalidInputError(done.stderr.strip().removeprefix("error: "))


def _fetch(name: str, revision: str | None, paths: list[str]) -> Path:
    """Downloads those of `paths` that the repository has, and gives its commit's folder."""
    from huggingface_hub import errors, snapshot_download

    patterns = [glob.escape(path) for path in paths]
    # On the calling thread, an interrupted download would first finish the file that it is on.
    pool = ThreadPoolExecutor(1)
    download = pool.submit(
        lambda: snapshot_download(name, revision=revision, allow_patterns=patterns)
    )
    pool.shutdown(wait=False)
    try:
        return Path(download.result())
    except errors.RevisionNotFoundError:
        raise InvalidInputError(f"{name} has no revision {revision!r}") from None
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            at = "" if revision is None else f" at revision {revision!r}"
            raise InvalidInputError(
                f"the model {name!r} is neither a folder nor a model that the Hugging Face hub "
                f"serves{at}. A private or gated one needs HF_TOKEN."
            ) from None
        reason = str(cause or error).strip().partition("\n")[0]
        raise Error(f"cannot fetch {name} from the Hugging Face hub: {reason}") from None


def _join(base: Path, adapter: Path) -> Path:
    """A folder of links to the adapter's files, and to those of `base` that it lacks."""
    from huggingface_hub import cached_assets_path

    left_out = _OF_THE_WHOLE + _OF_THE_MODULE
    if any((adapter / name).exists() for name in ["tokenizer.json", *_VOCABULARIES]):
        left_out = left_out + _OF_THE_TOKENIZER + _VOCABULARIES
    links = {file.name: file for file in base.resolve().iterdir() if file.name not in left_out}
    links |= {file.name: file for file in adapter.resolve().iterdir()}
    key = hashlib.sha256(repr(sorted(links.values())).encode()).hexdigest()[:16]
    # The worker reports the commit in a path that ends as those of the hub's cache do.
    joined = cached_assets_path("ringattn", "adapters", key) / "snapshots" / adapter.resolve().name
    joined.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=joined.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        for name, file in links.items():
            (draft / name).symlink_to(file)
        try:
            draft.rename(joined)
        except OSError:
            if not joined.is_dir():  # Otherwise an earlier call made the same links.
                raise
    return joined
