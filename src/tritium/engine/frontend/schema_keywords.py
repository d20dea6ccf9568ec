"""Rewrites the keywords of a JSON schema that llguidance lacks, and that pydantic and zod write for everyday types.

Each function changes a schema in place. Those that return a flag say whether the result may allow more than the
original did, in which case the finished answer must be checked.
"""

import json
from collections.abc import Iterator
from itertools import chain, combinations, islice, permutations
from typing import Any

Schema = dict[str, Any]

_KEYWORDS_WITH_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_KEYWORDS_WITH_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_ANNOTATIONS = {"title", "description", "default", "examples"}
_MAX_LISTED_SETS = 400  # every order of up to 5 values, or every subset of up to 8
_MAX_REFERENCES = 16
_MAX_COPIED_CHARACTERS = 1 << 16  # by which one keyword may grow a schema; beyond it, the answer is only checked

_FOLLOWED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# The other formats of the standard. Any format beyond these is only a note for the reader, as `path` is.
_CHECKED_FORMATS = (
    *("idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
)
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_BASE64 = "^(?:{0}{{4}})*(?:{0}{{2}}==|{0}{{3}}=)?$"
_FORMAT_PATTERNS = {
    "base64": _BASE64.format("[A-Za-z0-9+/]"),
    "base64url": _BASE64.format("[A-Za-z0-9_-]"),
    "fraction": "^-?[0-9]+(?:/[1-9][0-9]*)?$",
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
}


def subschemas(root: Schema) -> Iterator[Schema]:
    """Yield a schema and those within it, but no data such as a `default`. The caller may change each as it comes."""
    pending: list[Any] = [root]
    seen = set()
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            pending += [node.get(keyword) for keyword in _KEYWORDS_WITH_SCHEMAS]
            for keyword in _KEYWORDS_WITH_NAMED_SCHEMAS:
                if isinstance(node.get(keyword), dict):
                    pending += node[keyword].values()


def list_property_names(node: Schema, root: Schema) -> None:
    """Turn a `propertyNames` with few values, as of `dict[Enum, ...]`, into the `properties` that mean the same."""
    values = _finite_values(node.get("propertyNames"), root)
    if values is None or "patternProperties" in node or not isinstance(node.get("properties", {}), dict):
        return
    names = [value if isinstance(value, str) else json.dumps(value) for value in values]  # an `IntEnum` has numbers
    other_values = node.get("additionalProperties", {})
    if len(names) > 1 and len(names) * len(json.dumps(other_values)) > _MAX_COPIED_CHARACTERS:
        return
    node["properties"] = {name: node.get("properties", {}).get(name, other_values) for name in names}
    node["additionalProperties"] = False
    del node["propertyNames"]


def rewrite_property_names(node: Schema, root: Schema) -> bool:
    """Turn any other `propertyNames` into a pattern for the names, as far as one can say it."""
    names = _resolve(node.get("propertyNames"), root)
    if names is None:
        return False
    del node["propertyNames"]
    keywords = names.keys() - _ANNOTATIONS - {"type"}
    if not keywords:
        return False
    if "pattern" in names:
        pattern = names["pattern"]
    elif names.get("format") == "uuid":
        pattern = _UUID % "[1-8]"
    elif keywords & {"minLength", "maxLength"}:
        pattern = f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    else:
        pattern = _FORMAT_PATTERNS.get(str(names.get("format")))
    if isinstance(pattern, str) and "patternProperties" not in node:
        node["patternProperties"] = {pattern: node.get("additionalProperties", {})}
        node["additionalProperties"] = False
    return True


def rewrite_unique_items(node: Schema, root: Schema) -> bool:
    """Turn a set of few possible items into a list of its values. No grammar can say that other items differ."""
    if not isinstance(node.get("uniqueItems"), bool) or not node.pop("uniqueItems"):
        return False
    values = _finite_values(node.get("items"), root)
    fewest = node.get("minItems", 0)
    most = node.get("maxItems", len(values or ()))
    is_plain = node.get("type") == "array" and node.keys().isdisjoint(("prefixItems", "enum", "const"))
    if not (values and is_plain and isinstance(fewest, int) and isinstance(most, int)):
        return True
    node["maxItems"] = most = min(most, len(values))
    for choose in (permutations, combinations):
        choices = chain.from_iterable(choose(values, size) for size in range(max(fewest, 0), most + 1))
        sets = list(islice(choices, _MAX_LISTED_SETS + 1))
        if len(sets) <= _MAX_LISTED_SETS:
            if len(sets) * len(json.dumps(values)) > _MAX_COPIED_CHARACTERS:
                break
            node["enum"] = sets
            return False
    return True


def rewrite_format(node: Schema) -> bool:
    """Replace a `format` that llguidance does not know by its pattern, or else leave it out."""
    name = node.get("format")
    if not isinstance(name, str) or name in _FOLLOWED_FORMATS:
        return False
    del node["format"]
    if name in _FORMAT_PATTERNS:
        node.setdefault("pattern", _FORMAT_PATTERNS[name])
    elif name == "ipvanyaddress":
        node.setdefault("anyOf", [{"format": "ipv4"}, {"format": "ipv6"}])
    return name in _CHECKED_FORMATS


def _resolve(node: Any, root: Schema) -> Schema | None:
    """Return the schema that a node is or refers to, or None if that is unclear."""
    for _ in range(_MAX_REFERENCES):
        if not isinstance(node, dict):
            return None
        reference = node.get("$ref")
        if reference is None:
            return node
        if not str(reference).startswith("#/") or node.keys() - _ANNOTATIONS - {"$ref"}:
            return None
        node = root
        for key in reference.split("/")[1:]:
            node = node.get(key) if isinstance(node, dict) else None
    return None


def _finite_values(node: Any, root: Schema) -> list[Any] | None:
    """Return the different values of a schema that does nothing but list a few, or None for any other."""
    schema = _resolve(node, root)
    if schema is None or schema.keys() - _ANNOTATIONS - {"type", "enum", "const"}:
        return None
    if "const" in schema:
        return [schema["const"]]
    if isinstance(schema.get("enum"), list):
        return list({json.dumps(value, sort_keys=True): value for value in schema["enum"]}.values())
    return [False, True] if schema.get("type") == "boolean" else None
