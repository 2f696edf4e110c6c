"""The parts of the server's OpenAPI document that the clients show, in a form that suits any language."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal, TextIO

Schema = dict[str, Any]


@dataclass(frozen=True)
class Export:
    """A type of the clients', and the document's name for it."""

    name: str
    schema: str
    role: Literal["result", "settings", "options"] = "result"
    extends: "Export | None" = None


EXIT = Export("Exit", "Exit")
INFO = Export("SandboxInfo", "Info")
OPTIONS = Export("SandboxOptions", "Options", "options")
RECORDS = [
    OPTIONS,
    Export("Spec", "Spec", "settings"),
    EXIT,
    Export("Result", "Finished", extends=EXIT),
    INFO,
    Export("Converged", "Converged", extends=INFO),
    Export("CommandInfo", "CommandSummary"),
    Export("Entry", "Entry"),
    Export("Checkpoint", "Checkpoint"),
    Export("Capability", "Capability"),
]
# Other lists of words are written out where they are used.
KEYWORDS = ["Runtime", "Language", "Network", "Isolation", "User"]
# Text on the wire, for which each client has a type of its own.
UNITS = ["Size", "Span", "Timeout"]


@dataclass(frozen=True)
class Type:
    """`name` is a JSON type, `bytes`, `path`, `words`, a unit, a keyword or an export."""

    name: str
    item: "Type | None" = None
    words: tuple[str, ...] = ()
    is_nullable: bool = False


@dataclass(frozen=True)
class Field:
    name: str
    type: Type
    description: str
    is_required: bool
    may_be_absent: bool
    """Whether today's server ever leaves it out."""


# What the clients make of fields that JSON can carry only as text.
DECODED = {
    ("Finished", "files"): Type("object", Type("bytes")),
    ("Options", "workspace"): Type("path"),
}


class Document:
    def __init__(self, source: TextIO) -> None:
        self._schemas: dict[str, Schema] = json.load(source)["components"]["schemas"]

    def words(self, name: str) -> tuple[str, ...]:
        return tuple(self._schemas[name]["enum"])

    def description(self, export: Export) -> str:
        return _plain(self._schemas[export.schema])

    def fields(self, export: Export) -> list[Field]:
        """Without those that it inherits."""
        inherited = {field.name for field in self.fields(export.extends)} if export.extends else set()
        all_fields = self._fields(export, self._schemas[export.schema])
        return [field for field in all_fields if field.name not in inherited]

    def _fields(self, export: Export, schema: Schema, *, is_choice: bool = False) -> list[Field]:
        if "$ref" in schema:
            return self._fields(export, self._schemas[_referent(schema)])
        if parts := schema.get("allOf") or schema.get("oneOf"):
            is_choice = "oneOf" in schema
            return [field for part in parts for field in self._fields(export, part, is_choice=is_choice)]
        fields = []
        for name, body in schema["properties"].items():
            description = _plain(body)
            field = Field(
                name=name,
                type=DECODED.get((export.schema, name)) or self._type(body),
                description=description,
                is_required=name in schema.get("required", []) and not is_choice,
                may_be_absent=is_choice or "Left out" in description,
            )
            fields.append(field)
        return fields

    def _type(self, schema: Schema, *, is_nullable: bool = False) -> Type:
        if "oneOf" in schema:
            (value,) = (choice for choice in schema["oneOf"] if choice.get("type") != "null")
            return self._type(value, is_nullable=True)
        if "$ref" in schema:
            name = _referent(schema)
            exported = {it.schema: it.name for it in RECORDS} | {it: it for it in KEYWORDS + UNITS}
            if name in exported:
                return Type(exported[name], is_nullable=is_nullable)
            return self._type(self._schemas[name], is_nullable=is_nullable)
        if isinstance(schema["type"], list):
            return self._type(schema | {"type": schema["type"][0]}, is_nullable=True)
        if "enum" in schema:
            return Type("words", words=tuple(schema["enum"]), is_nullable=is_nullable)
        item = schema.get("items") or schema.get("additionalProperties")
        return Type(schema["type"], self._type(item) if item else None, is_nullable=is_nullable)


def _referent(schema: Schema) -> str:
    return str(schema["$ref"]).rpartition("/")[2]


def _plain(schema: Schema) -> str:
    """The description on one line, without the brackets of Rust's links."""
    described = schema if "description" in schema else schema.get("oneOf", [{}])[0]
    text = " ".join(described.get("description", "").split())
    return re.sub(r"\[(`[^`]+`)\]", r"\1", text)
