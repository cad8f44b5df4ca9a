"""Lists what programs may rely on, one fact a line, so that an addition only adds lines.

`.venv/bin/python tests/release/surface.py` records this checkout as a release, in a folder here
that is named for its version.
"""

import dataclasses
import inspect
import re
import subprocess
import typing
from pathlib import Path

import typer
from google.protobuf import descriptor_pb2

import ringattn
from ringattn._cli import app
from ringattn._local.daemon import find_program

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent


def protos():
    folder = ROOT / "proto"
    public = [path for path in sorted(folder.rglob("*.proto")) if path.parent.name != "internal"]
    compiled = subprocess.check_output(["protoc", "-I", folder, "-o", "/dev/stdout", *public])
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        yield f"file {file.name}"
        yield from _proto_types(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for rpc in service.method:
                takes = "stream " * rpc.client_streaming + rpc.input_type[1:]
                gives = "stream " * rpc.server_streaming + rpc.output_type[1:]
                yield f"rpc {file.package}.{service.name}.{rpc.name}({takes}) returns ({gives})"


def _proto_types(scope, messages, enums):
    for enum in enums:
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        yield f"message {name}"
        for field in message.field:
            kind = field.type_name[1:] or field.Type.Name(field.type).removeprefix("TYPE_").lower()
            if field.label == field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            elif field.proto3_optional:
                kind = f"optional {kind}"
            elif field.HasField("oneof_index"):
                kind += f" in {message.oneof_decl[field.oneof_index].name}"
            yield f"{name}.{field.name} = {field.number}: {kind}"
        yield from _proto_types(name, message.nested_type, message.enum_type)


def commands(command=None, name="ringattn"):
    command = command or typer.main.get_command(app)
    prefix = command.context_settings.get("auto_envvar_prefix")
    parameters = inspect.signature(command.callback).parameters if command.callback else {}
    hints = {name: parameter.annotation for name, parameter in parameters.items()}
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    spellings = {one: one.opts + one.secondary_opts for one in command.params}
    spellings |= {one: [f"ARGUMENT{place}"] for place, one in enumerate(arguments, 1)}
    yield f"{name} requires {sorted(min(spellings[one]) for one in spellings if one.required)}"
    for one, flags in spellings.items():
        for flag in flags:
            takes = "nothing" if getattr(one, "is_flag", False) else "a value"
            # A flag may become repeatable, if it keeps its default as its one value.
            (default,) = one.default if one.multiple and one.default else [one.default]
            yield f"{name} {flag} takes {takes}, default {default!r}"
            yield from (f"{name} {flag} {choice}" for choice in _choices(hints.get(one.name)))
            if one.multiple or one.nargs == -1:
                yield f"{name} {flag} may be repeated"
            if variable := one.envvar or (prefix and f"{prefix}_{one.name.upper()}"):
                yield f"{name} {flag} reads {variable}"
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{name} {word}")


def _choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    return [choice for part in typing.get_args(hint) for choice in _choices(part)]


def daemons():
    for name in ("ringattn-coordinator", "ringattn-worker"):
        text = subprocess.check_output([find_program(name), "--help"], text=True)
        for flag, value, variable in re.findall(r"(--[\w-]+) ?(\S*) +\(Env:(\w+)\)", text):
            yield f"{name} {flag} takes {'a value' if value else 'nothing'}"
            yield from (f"{name} {flag} {choice}" for choice in value.split("|") if "|" in value)
            yield f"{name} {flag} reads {variable}"


def python():
    for name in ringattn.__all__:
        value = getattr(ringattn, name)
        yield from (_class if inspect.isclass(value) else _function)(name, value)


def _class(name, cls):
    yield from (f"{name} is a {b.__name__}" for b in cls.__mro__[1:-1] if _public(b.__name__))
    for own in (base for base in cls.__mro__ if base.__module__.startswith("ringattn")):
        assigned = re.findall(r"\bself\.([a-z]\w*)(?::.*)? = ", inspect.getsource(own))
        for member in filter(_public, [*inspect.get_annotations(own), *assigned]):
            yield f"{name}.{member}"
        for member, value in vars(own).items():
            if not _public(member):
                continue
            if isinstance(value, property):
                yield f"{name}.{member}"
            elif inspect.isroutine(value):
                yield from _function(f"{name}.{member}", getattr(cls, member))
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        yield from (f"{name}.{field.name} may be {kind}" for kind in _alternatives(field.type))


def _public(name):
    return not name.startswith("_") or re.fullmatch("__(init|array|a?enter|a?exit)__", name)


def _alternatives(annotation):
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.split(r" \| (?![^\[]*\])", text)


def _function(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    plain = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = ", ".join(p.name for p in plain if p.default is p.empty)
    yield f"{'async ' * inspect.iscoroutinefunction(function)}{name}({required})"
    for place, p in enumerate(parameters, 1):
        if p not in plain:
            yield f"{name} takes any {p.kind.description} arguments"
        elif p.kind != p.KEYWORD_ONLY:
            yield f"{name} takes {p.name} as argument {place}"
        if p.default is not p.empty:
            yield f"{name} takes {p.name}={'...' if callable(p.default) else repr(p.default)}"


def cpp():
    for folder in ("kernels", "ringattn", "client/cpp"):
        for header in sorted((ROOT / folder / "include").rglob("*.h")):
            yield f"#include <{header.relative_to(ROOT / folder / 'include')}>"
            text = re.sub(r"//.*|^#.*", "", header.read_text(), flags=re.MULTILINE)
            yield from _declarations(re.sub(r"\s+", " ", text).replace("( ", "("), "")


def _statements(text):
    """Each declaration at the outermost level, and the body in braces that it may have."""
    depth = start = opened = 0
    for at, mark in enumerate(text):
        if mark == "{" and depth == 0:
            opened = at
        depth += (mark in "({") - (mark in ")}")
        if depth == 0 and mark == "}" and not re.search(r"[^=]= [^()]*$", text[start:opened]):
            yield text[start:opened].strip(), text[opened + 1 : at]
            start = at + 1
        elif depth == 0 and mark == ";":
            yield text[start:at].strip(), None
            start = at + 1


def _declarations(text, scope, public=True):
    """Fields and enumerators have their places, on which initialiser lists and casts depend."""
    fields = 0
    for head, body in _statements(text):
        if access := re.match(r"(public|protected|private): ", head):
            public, head = access[1] == "public", head[access.end() :]
        if not (head and public):
            continue
        opens = re.search(r"\b(namespace|enum class|enum|struct|class) ([\w:]+)[^()]*$", head)
        if opens and body is not None:
            inner = f"{scope}::{opens[2]}".lstrip(":")
            if opens[1] != "namespace":
                yield f"{scope}: {head}"
            if opens[1].startswith("enum"):
                values = filter(None, map(str.strip, body.split(",")))
                yield from (f"{inner}: value {n}, {value}" for n, value in enumerate(values))
            else:
                yield from _declarations(body, inner, opens[1] != "class")
        elif re.match(r"(using|inline|static|constexpr) |([^(<=]|<.*>|==)*\(", head):
            yield f"{scope}: {head.removeprefix('inline ').partition(' : ')[0]}"
        else:
            fields += 1
            yield f"{scope}: field {fields}, {head}"


PARTS = {part.__name__: part for part in (protos, commands, daemons, python, cpp)}

if __name__ == "__main__":
    release = HERE / ringattn.__version__
    release.mkdir()  # What a release has recorded never changes.
    for name, part in PARTS.items():
        (release / f"{name}.txt").write_text("".join(f"{x}\n" for x in dict.fromkeys(part())))
