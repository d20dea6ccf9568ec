"""Copies a native family's code out of its modules, and changes the copy as text, so that comments stay."""

import ast
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from tritium.models.decoder import Decoder

_FAMILIES = "tritium.models.families."
_PUBLIC_MODULES = ("tritium", "tritium.layers")
_MAX_LINE = 120


class Import(NamedTuple):
    """One imported name. `module` is empty for `import name`."""

    module: str
    name: str  # with its alias, if it has one

    @property
    def bound_name(self) -> str:
        """The name by which code uses it."""
        return self.name.split()[-1].partition(".")[0]


class Source(NamedTuple):
    """The code of a model file. Its last definition is the family's class, which is not yet registered."""

    imports: frozenset[Import]
    body: str

    @staticmethod
    def of(family: type[Decoder], class_name: str) -> "Source":
        """Copy a family's class under a new name, with everything of the families' own that it uses."""
        parts = list(_definitions(family.__module__, family.__name__, set()))
        definitions = [part for part in parts if isinstance(part, str)]
        definitions[-1] = definitions[-1].replace(f"class {family.__name__}(", f"class {class_name}(", 1)
        imports = {part for part in parts if isinstance(part, Import)}
        return Source(frozenset(imports), "\n\n".join(definitions))

    def importing(self, module: str, name: str) -> "Source":
        """Return the source with one more import."""
        return self._replace(imports=self.imports | {Import(module, name)})

    def private_modules(self) -> list[str]:
        """Return the modules of tritium that it imports and that may change in any release."""
        modules = {module for module, _ in self.imports if module.startswith("tritium")}
        return sorted(modules.difference(_PUBLIC_MODULES))

    def load(self) -> type[Decoder]:
        """Run the code, and return the family's class."""
        names: dict[str, Any] = {"__name__": "draft"}
        exec(f"{self._import_block()}\n{self.body}", names)
        return names[self._family_node().name]

    def text(self, architecture: str) -> str:
        """Return the imports and the code, with the class registered for an architecture."""
        lines = self.body.splitlines(keepends=True)
        lines.insert(self._family_node().lineno - 1, f"@register_model({architecture!a})\n")
        return f"{self.importing('tritium', 'register_model')._import_block()}\n\n\n{''.join(lines)}"

    def with_keyword(self, callee: str, keyword: str, value: str) -> "Source":
        """Return the source in which every call of `callee` has `keyword=value`. Comments inside a call are lost."""
        lines = self.body.splitlines(keepends=True)
        nodes = ast.walk(ast.parse(self.body))
        calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == callee]
        for call in sorted(calls, key=lambda call: (call.lineno, call.col_offset), reverse=True):
            keywords = {argument.arg: ast.unparse(argument) for argument in call.keywords}
            keywords[keyword] = f"{keyword}={value}"
            arguments = [*map(ast.unparse, call.args), *keywords.values()]
            first_line = call.lineno - 1
            last_line = (call.end_lineno or call.lineno) - 1
            before = lines[first_line][: call.col_offset]
            after = lines[last_line][call.end_col_offset :]
            lines[first_line : last_line + 1] = [_format_call(f"{before}{callee}(", arguments, f"){after}")]
        return self._replace(body="".join(lines))

    def with_member(self, name: str, value: str) -> "Source":
        """Return the source in which the family's class sets the attribute `name` to `value`."""
        family = self._family_node()
        assignments = [statement for statement in family.body if isinstance(statement, ast.Assign)]
        earlier = [statement for statement in assignments if ast.unparse(statement.targets[0]) == name]
        lines = self.body.splitlines(keepends=True)
        line = f"    {name} = {value}\n"
        if earlier:
            lines[earlier[0].lineno - 1 : earlier[0].end_lineno] = [line]
        else:
            lines.insert((assignments or family.body)[0].end_lineno or 0, line)
        return self._replace(body="".join(lines))

    def with_field(self, field: str, replacement: str) -> "Source":
        """Return the source that reads the config's field `replacement` in place of `field`."""
        return self._replace(body=re.sub(rf"\bconfig\.{field}\b", f"config.{replacement}", self.body))

    def with_method(self, method: str) -> "Source":
        """Return the source with one more method at the end of the family's class."""
        return self._replace(body=f"{self.body}\n{method}")

    def with_class(self, name: str, new_name: str, definition: str) -> "Source":
        """Return the source in which another class's definition stands for the class `name`, if it has that one."""
        lines = self.body.splitlines(keepends=True)
        for node in ast.parse(self.body).body:
            if isinstance(node, ast.ClassDef) and node.name == name:
                lines[node.lineno - 1 : node.end_lineno] = [definition]
        return self._replace(body=re.sub(rf"\b{name}\b", new_name, "".join(lines)))

    def without_unused_imports(self) -> "Source":
        """Return the source without the imports that edits have left unused."""
        used = {node.id for node in ast.walk(ast.parse(self.body)) if isinstance(node, ast.Name)}
        return self._replace(imports=frozenset(entry for entry in self.imports if entry.bound_name in used))

    def _family_node(self) -> ast.ClassDef:
        node = ast.parse(self.body).body[-1]
        assert isinstance(node, ast.ClassDef)
        return node

    def _import_block(self) -> str:
        """Return the imports in three sections: the standard library, other libraries, and tritium."""
        names_by_module = defaultdict(list)
        for module, name in sorted(self.imports):
            names_by_module[module].append(name)

        standard: list[str] = []
        libraries: list[str] = []
        own: list[str] = []
        statements = [(name, f"import {name}\n") for name in names_by_module.pop("", ())]
        for module, names in names_by_module.items():
            line = f"from {module} import {', '.join(names)}\n"
            if len(line) > _MAX_LINE:
                line = _format_call(f"from {module} import (", names, ")\n")
            statements.append((module, line))
        for module, statement in statements:
            package = re.split(r"\W", module)[0]
            if package in sys.stdlib_module_names:
                standard.append(statement)
            else:
                (own if package == "tritium" else libraries).append(statement)
        return "\n".join("".join(section) for section in (standard, libraries, own) if section).rstrip()


def _format_call(opening: str, arguments: list[str], closing: str) -> str:
    """Return a call on one line if it fits, and otherwise with a line for each argument."""
    line = f"{opening}{', '.join(arguments)}{closing}"
    if len(line) <= _MAX_LINE:
        return line
    indent = opening.removesuffix(opening.lstrip())
    argument_lines = "".join(f"{indent}    {argument},\n" for argument in arguments)
    return f"{opening}\n{argument_lines}{indent}{closing}"


def _definitions(module: str, name: str, seen: set[tuple[str, str]]) -> Iterator[str | Import]:
    """Yield the statement that defines `name` in a family's module, or its import, after those that it uses."""
    if (module, name) in seen:
        return
    seen.add((module, name))
    lines, statements = _read_module(module)
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            origin = getattr(statement, "module", "")
            for alias in statement.names:
                if (alias.asname or alias.name) != name:
                    continue
                if origin.startswith(_FAMILIES):
                    yield from _definitions(origin, name, seen)
                else:
                    yield Import(origin, ast.unparse(alias))
            continue

        if name not in _defined_names(statement):
            continue
        for node in _name_nodes(statement):
            if node.id != "register_model":
                yield from _definitions(module, node.id, seen)
        decorators = [node for node in getattr(statement, "decorator_list", ()) if not _is_registration(node)]
        first_line = min(node.lineno for node in (statement, *decorators))
        yield "".join(lines[first_line - 1 : statement.end_lineno])


@cache
def _read_module(module: str) -> tuple[list[str], list[ast.stmt]]:
    """Return the lines of a module, and its statements."""
    source = inspect.getsource(sys.modules[module])
    return source.splitlines(keepends=True), ast.parse(source).body


def _defined_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return [statement.name]
    return [node.id for node in _name_nodes(statement) if isinstance(node.ctx, ast.Store)]


def _name_nodes(statement: ast.stmt) -> list[ast.Name]:
    return [node for node in ast.walk(statement) if isinstance(node, ast.Name)]


def _is_registration(decorator: ast.expr) -> bool:
    return ast.unparse(decorator).startswith("register_model(")
