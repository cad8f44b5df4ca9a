"""Finds a checkpoint: a folder as it is, or a name on the Hugging Face hub."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .._errors import Error, InvalidInputError

# Repositories also hold ONNX, TensorFlow and pickled copies of the weights, which are left there.
_NEEDED = [
    "config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "[0-9]_*/model.safetensors",
]


def find_checkpoint(model: str | os.PathLike[str]) -> Path:
    name = os.fspath(model)
    folder = os.path.expanduser(name)
    if os.path.isdir(folder):
        return Path(folder)
    if os.path.exists(folder):
        raise InvalidInputError(f"the model {name} is a file. Give the checkpoint's folder.")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InvalidInputError(f"the model folder {name!r} does not exist")
    return _download(name)


def _download(name: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    # On the calling thread, an interrupted download would first finish the file that it is on.
    pool = ThreadPoolExecutor(1)
    download = pool.submit(lambda: snapshot_download(name, allow_patterns=_NEEDED))
    pool.shutdown(wait=False)
    try:
        return Path(download.result())
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            raise InvalidInputError(
                f"the model {name!r} is neither a folder nor a model that the Hugging Face hub "
                "serves. A private or gated one needs HF_TOKEN."
            ) from None
        reason = str(cause or error).strip().partition("\n")[0]
        raise Error(f"cannot fetch {name} from the Hugging Face hub: {reason}") from None
