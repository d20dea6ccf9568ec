"""Derives from a type hint how its values are flattened for msgpack, and how they are checked and rebuilt.

| Hint | Sent as |
| --- | --- |
| None, bool, int, float, str, bytes, `np.ndarray`, `Tensor`, `Literal` | itself |
| `Enum` | the member's name |
| list, tuple, set, frozenset, `Sequence` | a list |
| dict, `Mapping` | a map, whose keys must be scalars |
| dataclass, NamedTuple | a list of its fields, without those marked `Local` |
| union | the name of the value's class, then the value; None and unions of scalars need no name |
| `Any` | scalars, arrays, lists and dicts, unchecked; a tuple arrives as a list |
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import cache
from itertools import repeat
from reprlib import repr as brief
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

_Value = TypeVar("_Value")
_LOCAL_MARK = "local to its process"

# Marks a field that is not sent. The receiver gets the field's default, or None if it has no default.
Local = Annotated[_Value, _LOCAL_MARK]

# What may arrive for each scalar hint. As in Python's typing, a bool is an int, and an int is a float.
_SCALAR_TYPES: dict[Any, set[type]] = {
    NoneType: {NoneType},
    bool: {bool},
    int: {int, bool},
    float: {float, int, bool},
    str: {str},
    bytes: {bytes},
}
# Known by name, so that this module need not import them.
_ARRAY_CLASSES = {("numpy", "ndarray"), ("torch", "Tensor")}


class MessageError(ValueError):
    """A message is too large, is malformed, or does not fit its type."""


class Schema(NamedTuple):
    """The functions that flatten the values of one type hint for sending, and rebuild them on arrival."""

    description: str  # names every field and type, so that two versions of a message can be told apart
    flatten: Callable[[Any], Any] | None  # None if msgpack can take a value as it is
    rebuild: Callable[[Any], Any]  # raises `MessageError` if what arrived does not fit
    ready_types: frozenset[type] = frozenset()  # a value that arrives as one of these needs no `rebuild`
    is_leaf: bool = False  # no valid value needs `rebuild`, as with a scalar or an array


def derive_schema(hint: Any) -> Schema:
    """Return the schema of a type hint. Raise `TypeError` if its values cannot be sent."""
    origin = get_origin(hint) or hint
    arguments = get_args(hint)
    if hint is Any:
        return Schema("Any", None, lambda value: value)
    if origin in (Union, UnionType):
        return _union_schema(arguments)
    if origin is Literal:
        return _literal_schema(arguments)
    if origin in _SCALAR_TYPES:
        return _leaf_schema(origin.__name__, _SCALAR_TYPES[origin])
    if origin is tuple and arguments and arguments[-1] is not Ellipsis:
        return _fixed_tuple_schema(arguments)
    if origin in (list, tuple, set, frozenset, Sequence) and arguments:
        return _collection_schema(origin, arguments[0])
    if origin in (dict, Mapping) and arguments:
        return _mapping_schema(*arguments)
    if isinstance(origin, type):
        if (origin.__module__, origin.__name__) in _ARRAY_CLASSES:
            return _leaf_schema(origin.__name__, {origin})
        if issubclass(origin, Enum):
            return _enum_schema(origin)
        if dataclasses.is_dataclass(origin) or hasattr(origin, "_fields"):
            return _record_schema(origin)
    raise TypeError(f"{hint!r} cannot be sent to another process; mark the field `Local[...]` if it need not be")


@cache
def sent_fields(record: type) -> tuple[str, ...]:
    """Return the names of the fields of a dataclass or a NamedTuple that are not marked `Local`."""
    hints = get_type_hints(record, include_extras=True)
    names = []
    for field in _fields(record):
        marks = getattr(hints[field.name], "__metadata__", ())
        if _LOCAL_MARK not in marks:
            names.append(field.name)
    return tuple(names)


class _Field(NamedTuple):
    """A field of a dataclass or a NamedTuple."""

    name: str
    has_default: bool
    is_argument: bool  # of the constructor; False for `field(init=False)`


def _fields(record: Any) -> list[_Field]:
    if not dataclasses.is_dataclass(record):
        names = record._fields
        return [_Field(name, name in record._field_defaults, True) for name in names]
    fields = []
    for field in dataclasses.fields(record):
        has_default = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
        fields.append(_Field(field.name, has_default, field.init))
    return fields


def _mismatch(expected: str, value: Any) -> MessageError:
    if type(value) is list:
        return MessageError(f"expected {expected}, got a list of {len(value)}")
    return MessageError(f"expected {expected}, got {type(value).__name__}")


def _leaf_schema(description: str, leaf_types: set[type]) -> Schema:
    def rebuild(value: Any) -> Any:
        if type(value) not in leaf_types:
            raise _mismatch(description, value)
        return value

    return Schema(description, None, rebuild, frozenset(leaf_types), is_leaf=True)


def _literal_schema(choices: tuple[Any, ...]) -> Schema:
    choice_types = {type(choice) for choice in choices}

    def rebuild(value: Any) -> Any:
        if type(value) not in choice_types or value not in choices:
            raise MessageError(f"expected one of {choices}, got {brief(value)}")
        return value

    return Schema(repr(choices), None, rebuild)


def _enum_schema(enum: type[Enum]) -> Schema:
    names = _literal_schema(tuple(enum.__members__))
    return Schema(names.description, lambda member: member.name, lambda name: enum[names.rebuild(name)])


def _collection_schema(origin: type, item_hint: Any) -> Schema:
    """Return the schema of any number of items of one type."""
    item = derive_schema(item_hint)
    container: Any = list if origin is Sequence else origin

    def flatten(items: Any) -> list[Any]:
        return list(map(item.flatten, items)) if item.flatten else list(items)

    def rebuild(items: Any) -> Any:
        if type(items) is not list:
            raise _mismatch("a list", items)
        # This checks a long list of token ids without a call for each.
        if not items or item.ready_types.issuperset(map(type, items)):
            return container(items)
        return container(map(item.rebuild, items))

    is_native = item.flatten is None and origin in (list, tuple)
    return Schema(f"[{item.description}]", None if is_native else flatten, rebuild)


def _fixed_tuple_schema(item_hints: tuple[Any, ...]) -> Schema:
    """Return the schema of a tuple that has a type for each position."""
    schemas = [derive_schema(hint) for hint in item_hints]

    def flatten(items: Any) -> list[Any]:
        pairs = zip(schemas, items, strict=True)
        return [schema.flatten(item) if schema.flatten else item for schema, item in pairs]

    def rebuild(items: Any) -> tuple[Any, ...]:
        if type(items) is not list or len(items) != len(schemas):
            raise _mismatch(f"a list of {len(schemas)}", items)
        return tuple([schema.rebuild(item) for schema, item in zip(schemas, items, strict=True)])

    description = ", ".join(schema.description for schema in schemas)
    is_native = not any(schema.flatten for schema in schemas)
    return Schema(f"({description})", None if is_native else flatten, rebuild)


def _mapping_schema(key_hint: Any, value_hint: Any) -> Schema:
    """Return the schema of a dict, or of a `Mapping`, which arrives as a dict."""
    keys = derive_schema(key_hint)
    values = derive_schema(value_hint)
    if not keys.is_leaf:
        raise TypeError(f"the keys of a dict that is sent must be scalars, not {key_hint!r}")

    def flatten(mapping: Any) -> dict[Any, Any]:
        if values.flatten is None:
            return dict(mapping)
        return {key: values.flatten(value) for key, value in mapping.items()}

    def rebuild(mapping: Any) -> dict[Any, Any]:
        if type(mapping) is not dict:
            raise _mismatch("a dict", mapping)
        return {keys.rebuild(key): values.rebuild(value) for key, value in mapping.items()}

    return Schema(f"{{{keys.description}: {values.description}}}", flatten, rebuild)


def _record_schema(record: type) -> Schema:
    """Return the schema of a dataclass or a NamedTuple. The receiver builds it with its constructor."""
    schemas = _field_schemas(record)
    fields = _fields(record)
    flattened = [(index, schema.flatten) for index, schema in enumerate(schemas.values()) if schema.flatten]
    checks = [(name, schema.ready_types, schema.rebuild) for name, schema in schemas.items()]
    unsent_names = [field.name for field in fields if field.name not in schemas and field.is_argument]
    # A `Local` field without a default must still be given to the constructor.
    placeholders = {field.name: None for field in fields if field.name in unsent_names and not field.has_default}
    assigned_names = [field.name for field in fields if field.name in schemas and not field.is_argument]

    def flatten(value: Any) -> list[Any]:
        items = list(map(getattr, repeat(value), schemas))
        for index, flatten_field in flattened:
            if items[index] is not None:
                items[index] = flatten_field(items[index])
        return items

    def rebuild(items: Any) -> Any:
        """Check each field, call the constructor, and then set the fields that it does not take."""
        if type(items) is not list or len(items) != len(schemas):
            raise _mismatch(f"the {len(schemas)} fields of {record.__name__}", items)
        arguments = dict(zip(schemas, items, strict=True), **placeholders)
        for name, ready_types, rebuild_field in checks:
            if type(arguments[name]) in ready_types:
                continue
            try:
                arguments[name] = rebuild_field(arguments[name])
            except MessageError as error:
                raise MessageError(f"{record.__name__}.{name}: {error}") from None
        if not assigned_names:
            return record(**arguments)
        assigned = {name: arguments.pop(name) for name in assigned_names}
        value = record(**arguments)
        for name, item in assigned.items():
            object.__setattr__(value, name, item)  # the dataclass may be frozen
        return value

    description = ", ".join(f"{name}: {schema.description}" for name, schema in schemas.items())
    is_native = issubclass(record, tuple) and not flattened and not unsent_names
    return Schema(f"({description})", None if is_native else flatten, rebuild)


def _field_schemas(record: type) -> dict[str, Schema]:
    hints = get_type_hints(record)
    schemas = {}
    for name in sent_fields(record):
        try:
            schemas[name] = derive_schema(hints[name])
        except TypeError as error:
            raise TypeError(f"{record.__name__}.{name}: {error}") from None
    return schemas


def _union_schema(member_hints: tuple[Any, ...]) -> Schema:
    """Return the schema of a union, which names a value's class only if the receiver could not tell it."""
    schemas = [derive_schema(hint) for hint in member_hints]
    if all(schema.is_leaf for schema in schemas):
        description = " or ".join(sorted(schema.description for schema in schemas))
        return _leaf_schema(description, {leaf_type for schema in schemas for leaf_type in schema.ready_types})
    if NoneType in member_hints:
        other_hints = tuple(hint for hint in member_hints if hint is not NoneType)
        return _optional_schema(_union_schema(other_hints))
    if len(schemas) == 1:
        return schemas[0]
    return _tagged_schema(member_hints, schemas)


def _optional_schema(present: Schema) -> Schema:
    """Return the schema of a value that may be None."""

    def flatten(value: Any) -> Any:
        assert present.flatten
        return None if value is None else present.flatten(value)

    def rebuild(value: Any) -> Any:
        return None if value is None else present.rebuild(value)

    description = f"{present.description} or None"
    return Schema(description, flatten if present.flatten else None, rebuild, frozenset({NoneType}))


def _tagged_schema(member_hints: tuple[Any, ...], schemas: list[Schema]) -> Schema:
    """Return the schema of a union whose values are sent after the name of their class."""
    classes = [get_origin(hint) or hint for hint in member_hints]
    by_class = dict(zip(classes, schemas, strict=True))
    by_name = {member.__name__: schema for member, schema in by_class.items() if isinstance(member, type)}
    if len(by_name) < len(member_hints):
        raise TypeError(f"the members of a union that is sent must be classes with different names: {member_hints}")

    def flatten(value: Any) -> list[Any]:
        """Return the name of the member that a value belongs to, and the flattened value."""
        member: Any = type(value)
        if member not in by_class:
            member = next((candidate for candidate in classes if isinstance(value, candidate)), None)
        if member is None:
            raise MessageError(f"{type(value).__name__} is not one of {', '.join(by_name)}")
        flatten_member = by_class[member].flatten
        return [member.__name__, flatten_member(value) if flatten_member else value]

    def rebuild(tagged: Any) -> Any:
        if type(tagged) is not list or len(tagged) != 2 or type(tagged[0]) is not str:
            raise _mismatch("a message's name and its fields", tagged)
        name, value = tagged
        if name not in by_name:
            raise MessageError(f"unknown message {brief(name)}; expected one of {', '.join(by_name)}")
        return by_name[name].rebuild(value)

    # Sorted, because Python may reorder a union: it caches `list[A | B]` and `list[B | A]` as one.
    description = " or ".join(sorted(f"{name} {schema.description}" for name, schema in by_name.items()))
    return Schema(f"<{description}>", flatten, rebuild)
