"""Finds the syntax tree of a function, where that is sure to be the code that runs."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import linecache
import types
import warnings
from collections.abc import Iterator

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# These see the function's variables, which splitting it moves to other frames.
_REFLECTIVE = {"locals", "vars", "dir", "eval", "exec", "NameError", "UnboundLocalError"}
_REFLECTIVE_ATTRIBUTES = {"_getframe", "currentframe"}
# A generator expression that is the argument of one of these is used up before the call returns.
_CONSUMERS = {"all", "any", "dict", "list", "max", "min", "set", "sorted", "sum", "tuple"}
_LOOPS = (ast.For, ast.While)


def definition(code: types.CodeType) -> ast.FunctionDef | None:
    """A tree of the caller's own, or None if the function cannot be split with its meaning kept."""
    if code.co_flags & _SUSPENDS:
        return None
    tree, codes = _compiled("".join(linecache.getlines(code.co_filename)), code.co_filename)
    # The file may have changed since it was imported, or an import hook may have rewritten it.
    if tree is None or code not in codes:
        return None
    nodes = [
        node for node in ast.walk(tree) if _starts(node) == (code.co_name, code.co_firstlineno)
    ]
    if len(nodes) != 1:
        return None
    node = copy.deepcopy(nodes[0])
    if isinstance(node, ast.Lambda):
        body = ast.copy_location(ast.Return(node.body), node.body)
        node = function_node("forward", node.args, [body], node)
    assert isinstance(node, ast.FunctionDef)
    if any(_sees_its_frame(inner) for statement in node.body for inner in ast.walk(statement)):
        return None
    if _binds_late(node, {*code.co_cellvars}):
        return None
    if code.co_argcount:
        _spell_out_super(node, code.co_varnames[0])
    return node


def function_node(
    name: str, args: ast.arguments, body: list[ast.stmt], at: ast.AST
) -> ast.FunctionDef:
    node = ast.parse("def f(): pass").body[0]
    assert isinstance(node, ast.FunctionDef)
    node.name, node.args, node.body = name, args, body
    return ast.copy_location(node, at)


def nested_codes(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from nested_codes(constant)


@functools.lru_cache(maxsize=8)
def _compiled(text: str, filename: str) -> tuple[ast.Module | None, list[types.CodeType]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Importing the file has given them.
            tree = ast.parse(text)
            return tree, list(nested_codes(compile(tree, filename, "exec", dont_inherit=True)))
    except SyntaxError:
        return None, []


def _starts(node: ast.AST) -> tuple[str, int] | None:
    if isinstance(node, ast.FunctionDef):
        return node.name, min([node.lineno, *(part.lineno for part in node.decorator_list)])
    return ("<lambda>", node.lineno) if isinstance(node, ast.Lambda) else None


def _is_mangled(name: str) -> bool:
    return name.startswith("__") and not name.endswith("__")


def _sees_its_frame(node: ast.AST) -> bool:
    match node:
        case ast.Global() | ast.Nonlocal() | ast.ClassDef():
            return True
        case ast.Name(id=name):
            return name in _REFLECTIVE or _is_mangled(name)
        case ast.Attribute(attr=name):
            return name in _REFLECTIVE_ATTRIBUTES or _is_mangled(name)
    return False


def _binds_late(function: ast.FunctionDef, cells: set[str]) -> bool:
    """A closure reads a variable that may be assigned after the closure is made."""
    nodes = [inner for statement in function.body for inner in ast.walk(statement)]
    consumed = {
        node.args[0]
        for node in nodes
        if isinstance(node, ast.Call) and node.args and getattr(node.func, "id", "") in _CONSUMERS
    }
    looping = {inner for node in nodes if isinstance(node, _LOOPS) for inner in ast.walk(node)}
    stores = [
        (node.name if isinstance(node, ast.FunctionDef) else node.id, node)
        for node in nodes
        if isinstance(node, ast.FunctionDef)
        or (isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load))
    ]
    for closure in nodes:
        is_lazy = isinstance(closure, ast.GeneratorExp) and closure not in consumed
        if not (is_lazy or isinstance(closure, (ast.Lambda, ast.FunctionDef))):
            continue
        assert isinstance(closure, (ast.expr, ast.stmt))
        own = set(ast.walk(closure)) - {closure}
        read = cells & {node.id for node in own if isinstance(node, ast.Name)}
        for name, store in stores:
            is_later = store.lineno >= closure.lineno or {store, closure} <= looping
            if name in read and store not in own and is_later:
                return True
    return False


def _spell_out_super(function: ast.FunctionDef, first: str) -> None:
    """Without arguments it takes the first one of whichever function calls it."""
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super" and not node.args:
            names = ast.Name("__class__", ast.Load()), ast.Name(first, ast.Load())
            node.args = [ast.copy_location(name, node) for name in names]
