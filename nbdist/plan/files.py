"""A plan's JSON form, written one way and read as people save it."""

import json
import os
import re
import secrets
from pathlib import Path
from typing import Any

from nbdist.plan.errors import PlanError, brief

VERSION = 3
ADDED_IN = {"param_dtype": 2, "reduce_dtype": 2, "recompute": 2, "stages": 3, "microbatches": 3}
"""A plan is written in the oldest version that has all that it uses, for older releases."""
MAX_BYTES = 4 * 2**20
MAX_DEPTH = 16

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_BRACKET = re.compile(rf"{_STRING}|[\[\]{{}}]")
_ODD_SPACE = re.compile(rf"({_STRING})|[^\S \t\n]|[\ufeff\u200b]")
_CONSTANT = re.compile(rf"({_STRING})|\b(?:null|none)\b", re.IGNORECASE)


def dumps(arguments: dict[str, Any]) -> str:
    """One entry a line, so that plans compare well under version control."""
    version = max((added for name, added in ADDED_IN.items() if arguments[name]), default=1)
    lines = [f'  "version": {version}']
    for name, value in arguments.items():
        if ADDED_IN.get(name, 1) > version:
            continue
        if not isinstance(value, dict):
            text = json.dumps(value)
        elif name == "mesh" or not value:
            text = json.dumps(list(value.items()))
        else:
            text = "[\n" + ",\n".join(f"    {json.dumps(p)}" for p in value.items()) + "\n  ]"
        lines.append(f'  "{name}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def loads(source: str | bytes) -> dict[str, Any]:
    """The `Plan` arguments that a JSON document gives."""
    document = _parse(_decode(source))
    if not isinstance(document, _Object):
        raise PlanError('A plan is a JSON object, such as {"version": 1, "place": [...]}.')
    arguments: dict[str, Any] = {}
    for key, value in document:
        name = "_".join(key.lower().replace("-", " ").split())
        if name in arguments:
            raise PlanError(f"{brief(name)} is given twice. Keep one of them.", name)
        arguments[name] = value
    version = arguments.pop("version", VERSION)
    if type(version) is not int or version < 1:
        raise PlanError(f'"version" must be a whole number, such as 1, not {brief(version)}.')
    if version > VERSION:
        raise PlanError(
            f"This plan has format version {version}, and this nbdist reads up to version "
            f"{VERSION}. Upgrade nbdist."
        )
    return arguments


def read(path: str | os.PathLike[str]) -> bytes:
    """As much of a file as `loads` needs to accept it or to find it too large."""
    with Path(path).expanduser().open("rb") as file:
        return file.read(MAX_BYTES + 1)


def write(path: str | os.PathLike[str], text: str) -> None:
    target = Path(path).expanduser().resolve()
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)


class _Object(list[tuple[str, Any]]):
    """A JSON object as its pairs, so that their order and any repeats are kept."""


def _decode(source: str | bytes) -> str:
    if not isinstance(source, str | bytes | bytearray):
        raise PlanError(f"Expected JSON text, not {brief(source)}. To read a file, use Plan.load.")
    if len(source) > MAX_BYTES:
        raise PlanError(f"This is over {MAX_BYTES >> 20} MiB, too large to be a plan.")
    if isinstance(source, str):
        return source
    encoding = json.detect_encoding(source)
    try:
        return source.decode(encoding)
    except UnicodeDecodeError as error:
        line = source[: error.start].decode(encoding, "replace").count("\n") + 1
        raise PlanError(f"Line {line} is not {encoding} text. Save the plan as UTF-8.") from None


def _parse(text: str) -> Any:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    _check_depth(text)
    text = _ODD_SPACE.sub(lambda match: match[1] or " ", text)
    text = _CONSTANT.sub(lambda match: match[1] or "null", text)
    if not text.strip():
        raise PlanError("The plan is empty. Write one with plan.save(path).")
    try:
        return json.loads(text, object_pairs_hook=_Object, parse_float=_number, strict=False)
    except json.JSONDecodeError as error:
        raise PlanError(
            f"Not valid JSON at line {error.lineno}, column {error.colno}: {_diagnose(error)}"
        ) from None
    except ValueError:
        raise PlanError("A number in the plan has too many digits.") from None


def _number(text: str) -> int | float:
    """JSON does not tell 2 from 2.0, and some tools write the second."""
    return int(number) if (number := float(text)).is_integer() else number


def _check_depth(text: str) -> None:
    depth = 0
    for match in _BRACKET.finditer(text):
        depth += (match[0] in "[{") - (match[0] in "]}")
        if depth > MAX_DEPTH:
            line = text.count("\n", 0, match.start()) + 1
            raise PlanError(f"Line {line} is nested over {MAX_DEPTH} deep, which no plan is.")


def _diagnose(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not rest.strip():
        return "the text ends too soon. It may have been cut short."
    if (re.match(r"\s*[]}]", rest) and before.endswith(",")) or re.match(r",\s*[]}]", rest):
        return "remove the comma after the last entry."
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments. Remove this one."
    if rest[0] in "'‘’“”":
        return 'write names in straight double quotes (").'
    if rest.startswith("```"):
        return "remove the Markdown fence around it."
    if rest[0] == "(":
        return "write tuples in square brackets."
    return f"{error.msg.removesuffix(' at')}, near {brief(rest.splitlines()[0][:40])}."
