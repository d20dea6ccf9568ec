"""What an implementation is made of: the source that its tuning entries depend on, and its Triton kernels."""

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
# What launches every kernel. A change there says nothing about which configuration is best.
_MACHINERY = "tritium.kernels.runtime.", "tritium.kernels.native.library"


class Source(NamedTuple):
    digest: str
    kernels: tuple[Any, ...]


def read_source(root: Callable[..., Any]) -> Source:
    """Follow the global names that `root` uses to kernels, constants, and the author's own functions and classes.

    Comments, layout and decorators do not count, so a wider tuning space leaves the digest as it is.
    """
    texts: list[str] = []
    found: list[Any] = [_bare(root)]
    for each in found:
        if isinstance(each, partial):
            texts.append(repr([value for value in (*each.args, *each.keywords.items()) if " at 0x" not in repr(value)]))
            found.append(_bare(each.func))
            continue
        definition = each.fn if is_kernel(each) else each
        text, names = _parse(definition)
        texts.append(text)
        scope = getattr(definition, "__globals__", None) or getattr(inspect.getmodule(definition), "__dict__", {})
        for name in sorted(names):
            owner, _, attribute = name.partition(".")
            value = scope.get(owner)
            if attribute:
                value = (
                    vars(value).get(attribute) if inspect.ismodule(value) and _is_helper(value, definition) else None
                )
            if isinstance(value, int | float | str) or type(value) is tl.constexpr:
                texts.append(f"{name} = {getattr(value, 'value', value)!r}")
            elif callable(value) or hasattr(value, "run"):
                value = _bare(value)
                if all(value is not other for other in found) and (is_kernel(value) or _is_helper(value, definition)):
                    found.append(value)
    return Source(sha256("\n".join(texts).encode()).hexdigest()[:16], tuple(filter(is_kernel, found)))


def _bare(value: Any) -> Any:
    """Without decorators such as `torch.no_grad` and `triton.heuristics`."""
    while not is_kernel(value):
        inner = value.fn if type(value).__module__.startswith("triton.") and hasattr(value, "fn") else None
        if (inner := inner or (getattr(value, "__wrapped__", None) if inspect.isfunction(value) else None)) is None:
            break
        value = inner
    return value


def _is_helper(value: Any, definition: Any) -> bool:
    """Return whether a function, class or module counts as a part of the definition that uses it.

    For our kernels that is anything under `kernels/` but the machinery. For a plugin's it is anything in its folder.
    """
    if not (inspect.isfunction(value) or inspect.isclass(value) or inspect.ismodule(value)):
        return False
    module = value.__name__ if inspect.ismodule(value) else value.__module__
    user = definition.__module__
    if module == user:
        return True
    if user.startswith(_OUR_KERNELS):
        return module.startswith(_OUR_KERNELS) and not module.startswith(_MACHINERY)
    return _folder(module) is not None and _folder(module) == _folder(user)


def _folder(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return dirname(file) if file else None


@cache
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
    named = (node for node in ast.walk(tree) if isinstance(getattr(node, "value", node), ast.Name))
    return "\n".join(facts), {_dotted(node) for node in named if isinstance(node, ast.Name | ast.Attribute)}


def _dotted(node: Any) -> str:
    return node.id if isinstance(node, ast.Name) else f"{node.value.id}.{node.attr}"


def _constant(node: ast.AST) -> str:
    return repr(node.value) if isinstance(node, ast.Constant) else str(sum(1 for _ in ast.iter_child_nodes(node)))
