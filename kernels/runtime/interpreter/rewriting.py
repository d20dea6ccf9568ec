"""Turns a Triton function into the Python function that the interpreter calls."""

import ast
from functools import cache
from typing import Any

from triton.runtime import interpreter


class _Transformer(interpreter.ASTTransformer):
    """Triton's rewriting of a kernel's syntax tree, extended to loops."""

    def visit_For(self, node: ast.For) -> ast.For:
        """Hand `range` and `tl.range` to the builder, whose counter is a tensor, as it is on a GPU."""
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func).split(".")[-1] == "range":
            semantic = ast.Name("interpreter_semantic", ast.Load())
            builder = ast.Attribute(semantic, "builder", ast.Load())
            node.iter.func = ast.Attribute(builder, "loop", ast.Load())
        return node


class _Rewriter(interpreter.FunctionRewriter):
    """Triton's function rewriter, with our transformer."""

    ast_transformer = _Transformer()


@cache
def rewritten(function: Any) -> Any:
    """Return the Python function that the interpreter calls for a Triton function."""
    return _Rewriter(function).rewrite_ast()
