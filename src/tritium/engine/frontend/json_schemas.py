"""Turns a JSON schema into a Lark rule that llguidance can follow."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

from tritium.engine.frontend.grammar_worker import CHECK_COMMENT
from tritium.engine.frontend.schema_keywords import (
    list_property_names,
    rewrite_format,
    rewrite_property_names,
    rewrite_unique_items,
    subschemas,
)

# Free whitespace lets a model pad for ever. A schema's own `x-guidance` may choose otherwise.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def json_rule(name: str, schema: dict[str, Any]) -> str:
    """Return the Lark rule of this name that matches a schema.

    llguidance can rarely prove that the branches of a `oneOf` exclude each other, so it follows them as `anyOf`. Nor
    can it keep the items of a set apart. A rule that allows too much is captured, and the grammar's process checks what
    it matched against the schema.
    """
    style = dict(_JSON_STYLE)
    if isinstance(schema.get("x-guidance"), dict):
        style |= schema["x-guidance"]
    followed = json.loads(json.dumps(schema))  # a deep copy, which is changed below
    for node in subschemas(followed):
        list_property_names(node, followed)
    exact = json.dumps(followed)

    allows_too_much = False
    for node in subschemas(followed):
        allows_too_much |= rewrite_property_names(node, followed)
        allows_too_much |= rewrite_unique_items(node, followed)
        allows_too_much |= rewrite_format(node)
    unions = [node for node in _objects_in(followed) if isinstance(node.get("oneOf"), list)]
    _require_tags(unions, followed)
    for union in unions:
        union.pop("discriminator", None)  # llguidance refuses it beside a recursive `$ref`

    body = f"%json {json.dumps(followed | {'x-guidance': style})}"
    if unions or allows_too_much:
        return f"{CHECK_COMMENT} {name} {exact}\n{name}[capture]: {body}"
    return f"{name}: {body}"


def _objects_in(document: Any) -> Iterator[dict[str, Any]]:
    """Yield every JSON object in a document, at any depth."""
    pending = [document]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield node
            pending += node.values()
        elif isinstance(node, list):
            pending += node


def _require_tags(unions: list[dict[str, Any]], root: dict[str, Any]) -> None:
    """Make each branch of a discriminated union write its tag, which pydantic leaves optional if it has a default.

    A reference's target is changed in place, because llguidance refuses keywords beside a recursive `$ref`.
    """
    pending: list[tuple[Any, str]] = []
    for union in unions:
        discriminator = union.get("discriminator")
        if isinstance(discriminator, dict) and isinstance(discriminator.get("propertyName"), str):
            pending.append((union, discriminator["propertyName"]))

    seen = set()
    while pending:
        node, tag = pending.pop()
        if not isinstance(node, dict) or (id(node), tag) in seen:
            continue
        seen.add((id(node), tag))
        with suppress(LookupError, TypeError, AttributeError):  # llguidance says what is wrong with a malformed schema
            if tag in node.get("properties", ()) and tag not in node.get("required", ()):
                node["required"] = [*node.get("required", ()), tag]
            for keyword in ("oneOf", "anyOf", "allOf"):
                pending += [(branch, tag) for branch in node.get(keyword, ())]
            if node.get("$ref", "").startswith("#"):
                pending.append((reduce(getitem, node["$ref"].split("/")[1:], root), tag))
