"""Writes the TypeScript client's types, from the OpenAPI document on standard input."""

import json
import re
import sys

from schema import KEYWORDS, OPTIONS, RECORDS, Document, Export, Field, Type

HEAD = """/** The server's types. scripts/generate-clients writes this file from its OpenAPI document. */
import type { Duration, Size, Timeout } from "./units.js";
"""
PLAIN = {"integer": "number", "path": "string", "bytes": "Uint8Array", "Span": "Duration"}


def camel_case(name: str) -> str:
    return re.sub(r"_([a-z])", lambda match: match[1].upper(), name)


def union(words: tuple[str, ...]) -> str:
    return " | ".join(map(json.dumps, words))


def annotation(kind: Type, *, is_given: bool) -> str:
    if not kind.item:
        return union(kind.words) or PLAIN.get(kind.name, kind.name)
    item = annotation(kind.item, is_given=is_given)
    if kind.name == "object":
        return f"Record<string, {item}>"
    array = f"({item})[]" if kind.item.words else f"{item}[]"
    return f"readonly {array}" if is_given else array


def declaration(export: Export, field: Field) -> str:
    is_given = export.role == "options"
    text = annotation(field.type, is_given=is_given)
    if is_given or field.may_be_absent:
        return f"{camel_case(field.name)}?: {text};"
    return f"{camel_case(field.name)}: {text}{' | null' if field.type.is_nullable else ''};"


def print_comment(text: str, indent: str) -> None:
    if text:
        print(f"{indent}/** {text.replace('*/', '* /')} */")


def main() -> None:
    document = Document(sys.stdin)
    print(HEAD)
    for name in [*KEYWORDS, "ErrorKind"]:
        print(f"export type {name} = {union(document.words(name))};")
    options = document.fields(OPTIONS)
    for constant, units in [("SIZE_OPTIONS", ["Size"]), ("DURATION_OPTIONS", ["Span", "Timeout"])]:
        names = [camel_case(it.name) for it in options if it.type.name in units]
        print(f"export const {constant} = {json.dumps(names)};")
    for export in RECORDS:
        print()
        print_comment(document.description(export), "")
        base = f" extends {export.extends.name}" if export.extends else ""
        print(f"export interface {export.name}{base} {{")
        for field in document.fields(export):
            print_comment(field.description, "  ")
            print(f"  {declaration(export, field)}")
        print("}")


main()
