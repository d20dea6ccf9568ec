"""Finds an op implementation's Triton kernels, and hashes its source so that stale tuning entries are noticed."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable
from functools import cache, partial
from hashlib import sha256
from os.path import dirname
from typing import Any, NamedTuple

from tritium.kernels.runtime.language import is_kernel, tl

_OUR_KERNELS = "tritium.kernels."
# The modules that launch every kernel. A change there says nothing about which configuration is best.
_LAUNCH_MODULES = "tritium.kernels.runtime.", "tritium.kernels.native.library"


class Source(NamedTuple):
    """A digest of an implementation's code, and the Triton kernels that the code uses."""

    digest: str  # a tuning entry with another digest is stale
    kernels: tuple[Any, ...]


def read_source(root: Callable[..., Any]) -> Source:
    """Follow the global names that `root` uses to kernels, constants, and the author's own functions and classes.

    Comments, layout and decorators do not count, so a wider tuning space leaves the digest as it is.
    """
    texts: list[str] = []
    parts: list[Any] = [_undecorated(root)]
    for part in parts:  # the list grows as helpers are found
        if isinstance(part, partial):
            bound_values = (*part.args, *part.keywords.items())
            # An address differs from one process to the next.
            texts.append(repr([value for value in bound_values if " at 0x" not in repr(value)]))
            parts.append(_undecorated(part.func))
            continue
        definition = part.fn if is_kernel(part) else part
        text, names = _parse(definition)
        texts.append(text)
        for name in sorted(names):
            value = _look_up(name, definition)
            if isinstance(value, int | float | str) or type(value) is tl.constexpr:
                texts.append(f"{name} = {getattr(value, 'value', value)!r}")
            elif callable(value) or hasattr(value, "run"):
                value = _undecorated(value)
                is_new = all(value is not other for other in parts)
                if is_new and (is_kernel(value) or _is_helper(value, definition)):
                    parts.append(value)
    digest = sha256("\n".join(texts).encode()).hexdigest()[:16]
    return Source(digest, tuple(filter(is_kernel, parts)))


def _look_up(name: str, definition: Any) -> Any:
    """Return the value of a global `name` or of a helper's `module.name`, as a definition sees it, or None."""
    scope = getattr(definition, "__globals__", None) or getattr(inspect.getmodule(definition), "__dict__", {})
    owner, _, attribute = name.partition(".")
    value = scope.get(owner)
    if not attribute:
        return value
    if inspect.ismodule(value) and _is_helper(value, definition):
        return vars(value).get(attribute)
    return None


def _undecorated(value: Any) -> Any:
    """Return the function or kernel under decorators such as `torch.no_grad` and `triton.heuristics`."""
    while not is_kernel(value):
        inner = None
        if type(value).__module__.startswith("triton.") and hasattr(value, "fn"):
            inner = value.fn
        elif inspect.isfunction(value):
            inner = getattr(value, "__wrapped__", None)
        if inner is None:
            break
        value = inner
    return value


def _is_helper(value: Any, definition: Any) -> bool:
    """Return whether a function, class or module counts as a part of the definition that uses it.

    For our kernels that is anything under `kernels/` but `_LAUNCH_MODULES`. For a plugin's it is its whole folder.
    """
    if not (inspect.isfunction(value) or inspect.isclass(value) or inspect.ismodule(value)):
        return False
    module = value.__name__ if inspect.ismodule(value) else value.__module__
    using_module = definition.__module__
    if module == using_module:
        return True
    if using_module.startswith(_OUR_KERNELS):
        return module.startswith(_OUR_KERNELS) and not module.startswith(_LAUNCH_MODULES)
    return _folder(module) is not None and _folder(module) == _folder(using_module)


def _folder(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return dirname(file) if file else None


@cache
def _parse(definition: Any) -> tuple[str, set[str]]:
    """Return a text that stands for a definition's code in the digest, and the names that the code uses."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(definition)))
    except (OSError, TypeError, SyntaxError):  # typed at a prompt, or a lambda inside a longer statement
        code = getattr(definition, "__code__", None)
        if code:
            return code.co_code.hex(), set(code.co_names)
        return type(definition).__name__, set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            node.decorator_list = []
    # Each node's kind, name and constant: unlike a dump of the tree, they are the same on every Python.
    facts = []
    names = set()
    for node in ast.walk(tree):
        identifiers = [getattr(node, field, None) for field in ("id", "attr", "arg")]
        facts.append(f"{type(node).__name__} {identifiers} {_constant(node)}")
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            names.add(f"{node.value.id}.{node.attr}")
    return "\n".join(facts), names


def _constant(node: ast.AST) -> str:
    """Return a constant node's value, or any other node's number of children."""
    return repr(node.value) if isinstance(node, ast.Constant) else str(sum(1 for _ in ast.iter_child_nodes(node)))
