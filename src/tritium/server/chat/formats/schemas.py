"""Reads what a tool's JSON schema allows, for formats whose values are not JSON. A schema may be malformed."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
Schemas = Mapping[str, Schema]  # each tool's parameters, by its name

_MAX_NODES = 1024  # that are visited for one value, however a schema's references multiply them
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def type_of(value: Any) -> str:
    """Return the name of a JSON value's type."""
    return _TYPE_NAMES.get(type(value), "null")


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Return a schema's alternatives, without references and unions at their top. Each has one `type`, or none."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MAX_NODES):
        if not pending:
            break
        node = pending.pop()
        if node is False:
            continue
        node = node if isinstance(node, dict) else {}
        branches = _branches(node, root)
        if branches is None:
            found.append(node)
        else:
            pending += reversed(branches)
    return found


def types_of_parameter(root: Schema, key: str) -> set[str]:
    """Return the types that a tool's parameter may have, or an empty set if its schema does not limit them."""
    types = set()
    for parameters in alternatives(root, root):
        schema = properties_of(parameters).get(key, parameters.get("additionalProperties", False))
        types |= {branch.get("type") for branch in alternatives(schema, root)}
    names = {str(name).lower() for name in types}  # Google's clients write `STRING`
    return set() if None in types else {"string" if name == "str" else name for name in names}


def properties_of(schema: Schema) -> Schema:
    """Return the schemas of an object's named members."""
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_by(schema: Schema) -> list[str]:
    """Return the names of the members that an object must have."""
    required = schema.get("required")
    return [name for name in required if isinstance(name, str)] if isinstance(required, list) else []


def _branches(node: Schema, root: Schema) -> list[Any] | None:
    """Return the simpler schemas that a node stands for, or None if it is as simple as it can be."""

    def without(keyword: str) -> Schema:
        return {name: value for name, value in node.items() if name != keyword}

    if "$ref" in node:
        return [_merged(without("$ref"), _target(node["$ref"], root))]
    if isinstance(node.get("allOf"), list) and node["allOf"]:
        first, *rest = node["allOf"]
        merged = _merged(without("allOf"), first)
        nested = merged.get("allOf")
        return [merged | {"allOf": rest + (nested if isinstance(nested, list) else [])}]
    for keyword in ("anyOf", "oneOf"):
        if isinstance(node.get(keyword), list):
            return [_merged(without(keyword), branch) for branch in node[keyword] if branch is not False]
    if node.get("nullable") is True:
        return [without("nullable"), {"type": "null"}]
    if "const" in node:
        return [without("const") | {"enum": [node["const"]]}]
    if isinstance(node.get("enum"), list):
        types = dict.fromkeys(map(type_of, node["enum"]))
        if list(types) == [node.get("type")]:
            return None
        return [node | {"type": name, "enum": [v for v in node["enum"] if type_of(v) == name]} for name in types]
    if isinstance(node.get("type"), list):
        return [node | {"type": name} for name in node["type"]]
    if not isinstance(node.get("type", ""), str):
        return [without("type")]
    if "type" not in node and "properties" in node:
        return [node | {"type": "object"}]
    return None if "allOf" not in node else [without("allOf")]


def _merged(outer: Schema, inner: Any) -> Schema:
    """Return a schema with the keywords of both."""
    if not isinstance(inner, dict):
        return outer
    merged = outer | inner
    if "properties" in merged:
        merged["properties"] = properties_of(outer) | properties_of(inner)
    if "required" in merged:
        merged["required"] = list(dict.fromkeys(required_by(outer) + required_by(inner)))
    return merged


def _target(reference: Any, root: Schema) -> Any:
    """Return the part of a schema that a reference points to, or an empty schema if there is none."""
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        node: Any = root
        for step in unquote(reference).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            node = node[int(step)] if isinstance(node, list) else node[step]
        return node if reference.startswith("#") else {}
    return {}
