"""The fields of TensorRT-LLM's BertAttention plugin, from JSON to their message."""

from collections.abc import Mapping
from pathlib import Path

from .._errors import InvalidInputError, unknown_name
from .._files.text import is_whole, read_json
from ..v1 import ringattn_pb2 as pb
from .messages import build


def _integer(name: str, value: object) -> int:
    if not is_whole(value):
        raise InvalidInputError(f"plugin field {name} is {value!r}, and must be a whole number")
    assert isinstance(value, int | float)
    return int(value)


def _convert(name: str, value: object) -> object:
    fields = pb.PluginConfig.DESCRIPTOR.fields_by_name
    if name not in fields:
        raise unknown_name("plugin field", name, list(fields))
    field = fields[name]
    if name == "cp_group":
        ranks = value if isinstance(value, list | tuple) else [value]
        return [_integer(name, rank) for rank in ranks]
    if field.type == field.TYPE_BOOL:
        if value not in (0, 1):  # The plugin itself stores its flags as 8-bit integers.
            raise InvalidInputError(f"plugin field {name} is {value!r}, and must be true or false")
        return bool(value)
    if field.type == field.TYPE_FLOAT:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise InvalidInputError(f"plugin field {name} is {value!r}, and must be a number")
        return value
    return _integer(name, value)


def to_plugin_config(fields: Mapping[str, object]) -> pb.PluginConfig:
    """Checks names and types. The service checks what the values mean."""
    converted = {name: _convert(name, value) for name, value in fields.items()}
    return build(pb.PluginConfig, **converted)


def read_plugin_config(path: Path) -> dict[str, object]:
    fields = read_json(path)
    if not isinstance(fields, dict):
        raise InvalidInputError(f"{path} must hold one JSON object of plugin fields")
    try:
        to_plugin_config(fields)
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None
    return fields
