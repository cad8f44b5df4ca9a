"""A script: loads the tokenizer in a folder as transformers does, and writes the outcome as JSON.

    tokenizer_export.py FOLDER OUTPUT

It rewrites the folder's files, and runs in a process of its own, so that its caller never imports
transformers' models or PyTorch.
"""

import inspect
import json
import sys
from pathlib import Path
from typing import Any

# Of a checkpoint's arguments for its tokenizer, these say where to find files, or whom to trust.
_IGNORED = {"cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code"}
# In transformers 4. Other classes ignored the setting, though their files may have it.
_OBEYED_ADD_BOS = {"CodeLlamaTokenizer", "GemmaTokenizer", "LlamaTokenizer"}


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def _asked_token(tokenizer: Any, settings: dict[str, Any], name: str) -> str | None:
    """Some families get a generic class, without the default of the class that they name."""
    import transformers

    kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if not settings.get(f"add_{name}") or (name == "bos_token" and kind not in _OBEYED_ADD_BOS):
        return None
    usual = inspect.signature(getattr(transformers, kind, object)).parameters.get(name)
    token = getattr(tokenizer, name) or (usual and usual.default)
    if not isinstance(token, str) or tokenizer.backend_tokenizer.token_to_id(token) is None:
        return None
    return token


def _keep_tokens(backend: Any, start: str | None, end: str | None) -> None:
    """transformers 4 obeyed add_bos_token and add_eos_token in training, and 5 drops them."""
    from tokenizers import Encoding
    from tokenizers.processors import TemplateProcessing

    backend.no_padding()
    backend.no_truncation()
    probe = Encoding.merge([])
    probe.pad(1, pad_token="$A")
    first = had = backend.post_process(probe).tokens
    if start not in (None, first[0]):
        first = [start, *first]
    if end not in (None, first[-1]):
        first = [*first[: first.index("$A") + 1], end]
    if first != had:
        backend.post_processor = TemplateProcessing(
            single=first,
            pair=first + [f"{piece.replace('$A', '$B')}:1" for piece in first],
            special_tokens=[(piece, backend.token_to_id(piece)) for piece in {*first} - {"$A"}],
        )


def _load(folder: Path, arguments: dict[str, Any]) -> Any:
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer, TokenizersBackend

    file = folder / "tokenizer.json"
    saved = Tokenizer.from_file(str(file)) if file.exists() else None
    if saved is not None:
        saved.save(str(file))  # transformers needs its optional fields.
    arguments = arguments | {"trust_remote_code": False, "local_files_only": True}
    tokenizer = AutoTokenizer.from_pretrained(folder, **arguments)
    if not hasattr(tokenizer, "backend_tokenizer"):
        sys.exit(f"its tokenizer_class, {type(tokenizer).__name__}, runs only in Python")
    if saved is None or type(saved.model) is type(tokenizer.backend_tokenizer.model):
        return tokenizer
    # The family's usual class has put the vocabulary into an algorithm that it was not made for.
    return TokenizersBackend.from_pretrained(folder, **arguments)


def export(folder: Path) -> dict[str, Any]:
    sys.modules["torch"] = None  # type: ignore[assignment]  # It would take seconds to load.
    module = _read(folder / "sentence_bert_config.json")
    given = module.get("tokenizer_args") or module.get("processor_kwargs") or {}
    arguments = {name: value for name, value in given.items() if name not in _IGNORED}
    tokenizer = _load(folder, arguments)
    settings = _read(folder / "tokenizer_config.json") | arguments
    start, end = (_asked_token(tokenizer, settings, name) for name in ("bos_token", "eos_token"))
    _keep_tokens(tokenizer.backend_tokenizer, start, end)
    templates = tokenizer.chat_template
    return {
        "backend": tokenizer.backend_tokenizer.to_str(),
        "cuts_left": tokenizer.truncation_side == "left",
        "gives_token_types": "token_type_ids" in tokenizer.model_input_names,
        "splits_special_tokens": bool(tokenizer.split_special_tokens),
        "sanitizes_chats": bool(getattr(tokenizer, "sanitize_control_tokens", False)),
        "special_tokens": tokenizer.special_tokens_map,
        "special_ids": tokenizer.all_special_ids,
        "chat_template": templates.get("default") if isinstance(templates, dict) else templates,
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(export(Path(sys.argv[1]))))
