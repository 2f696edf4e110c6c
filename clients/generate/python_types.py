"""Writes the Python client's types, from the OpenAPI document on standard input."""

import sys
import textwrap

from schema import EXIT, KEYWORDS, OPTIONS, RECORDS, UNITS, Document, Export, Field, Type

HEAD = '''"""The server's types. scripts/generate-clients writes this file from its OpenAPI document."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NotRequired, TypeAlias, TypedDict

from ._bases import Ending, Environment, LocalPath
from .units import Duration, SizeLike
'''
PLAIN = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "path": "LocalPath"}
UNITS_GIVEN = {"Size": "SizeLike", "Span": "Duration", "Timeout": "Duration"}
# For an older server, which lacks the field.
DEFAULTS = {"boolean": "False", "string": '""', "array": "field(default_factory=list)"}


def annotation(kind: Type, *, is_given: bool) -> str:
    """A value that `is_given` by the caller may come in more forms than one from the server."""
    if kind.item:
        item = annotation(kind.item, is_given=is_given)
        if kind.name == "array":
            return f"Sequence[{item}]" if is_given else f"list[{item}]"
        return f"Mapping[str, {item}]" if is_given else f"dict[str, {item}]"
    if kind.words:
        return f"Literal{list(kind.words)}"
    if kind.name in UNITS:
        return UNITS_GIVEN[kind.name] if is_given else "str"
    return PLAIN.get(kind.name, kind.name)


def declaration(export: Export, field: Field) -> str:
    text = annotation(field.type, is_given=export.role == "options")
    if export.role == "options":
        return f"{field.name}: {text}"
    if field.type.is_nullable:
        text += " | None"
    if export.role == "settings":
        return f"{field.name}: NotRequired[{text}]" if field.may_be_absent else f"{field.name}: {text}"
    if field.is_required:
        return f"{field.name}: {text}"
    return f"{field.name}: {text} = {'None' if field.type.is_nullable else DEFAULTS[field.type.name]}"


def docstring(text: str) -> list[str]:
    return textwrap.wrap(f'"""{text}"""', 104) if text else []


def heading(export: Export) -> str:
    if export.role == "options":
        return f"class {export.name}(Environment, total=False):"
    if export.role == "settings":
        return f"class {export.name}(TypedDict):"
    base = export.extends.name if export.extends else "Ending" if export is EXIT else ""
    return f"@dataclass(frozen=True, kw_only=True)\nclass {export.name}({base}):"


def main() -> None:
    document = Document(sys.stdin)
    print(HEAD)
    for name in KEYWORDS:
        print(f"{name}: TypeAlias = Literal{list(document.words(name))}")
    options = document.fields(OPTIONS)
    print("SIZE_OPTIONS =", tuple(it.name for it in options if it.type.name == "Size"))
    print("DURATION_OPTIONS =", tuple(it.name for it in options if it.type.name in ("Span", "Timeout")))
    for export in RECORDS:
        lines = docstring(document.description(export))
        for field in document.fields(export):
            is_inherited = export is OPTIONS and field.name == "env"
            if not is_inherited:
                lines += [declaration(export, field), *docstring(field.description)]
        print(heading(export))
        print(textwrap.indent("\n".join(lines), "    "))


main()
