"""What an implementation is made of: the source that its tuning entries depend on, and its Triton kernels."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from hashlib import sha256
from typing import Any, NamedTuple

from tritium.kernels.language import is_kernel, tl


class Source(NamedTuple):
    digest: str
    kernels: tuple[Any, ...]


def read_source(root: Callable[..., Any]) -> Source:
    """Follow the global names that `root` uses to kernels, constants, and functions and classes of the same file.

    Comments, layout and decorators do not count, so a wider tuning space leaves the digest as it is.
    """
    texts: list[str] = []
    found: list[Any] = [root]
    for each in found:
        definition = each.fn if is_kernel(each) else each
        text, names = _parse(definition)
        texts.append(text)
        scope = getattr(definition, "__globals__", None) or getattr(inspect.getmodule(definition), "__dict__", {})
        for name in sorted(names & scope.keys()):
            value = scope[name]
            if isinstance(value, int | float | str) or type(value) is tl.constexpr:
                texts.append(f"{name} = {getattr(value, 'value', value)!r}")
            elif all(value is not other for other in found) and (is_kernel(value) or _beside(value, definition)):
                found.append(value)
    return Source(sha256("\n".join(texts).encode()).hexdigest()[:16], tuple(filter(is_kernel, found)))


def _beside(value: Any, definition: Any) -> bool:
    return (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__ == definition.__module__


def _parse(definition: Any) -> tuple[str, set[str]]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(definition)))
    except (OSError, TypeError, SyntaxError):  # typed at a prompt, or a lambda inside a longer statement
        code = getattr(definition, "__code__", None)
        return (code.co_code.hex(), set(code.co_names)) if code else (type(definition).__name__, set())
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            node.decorator_list = []
    # Names and constants in source order: unlike a dump of the tree, they are the same on every Python.
    facts = (
        f"{type(node).__name__} {[getattr(node, name, None) for name in ('id', 'attr', 'arg')]} {_constant(node)}"
        for node in ast.walk(tree)
    )
    return "\n".join(facts), {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _constant(node: ast.AST) -> str:
    return repr(node.value) if isinstance(node, ast.Constant) else str(sum(1 for _ in ast.iter_child_nodes(node)))
