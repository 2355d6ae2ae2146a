"""Splits a function around a statement that cannot be captured.

The statements before and after it become functions of their own, the parts, which capture tries
again. What is left is the driver. Python runs that, and it passes each callee through `route`, so
that the functions and modules that it calls can be captured too:

    def forward(self, x):          def forward(self, x):
        h = self.up(x)                 (h,) = run_part(0, self=self, x=x)
        h = noisy(h)                   h = route(noisy)(h)
        return self.down(h)            return run_part(1, self=self, h=h)

Dynamo's own graph breaks would need its frame hook and its process-wide caches, and give up on a
function whose break lies in a loop. All code keeps its file and line numbers.
"""

from __future__ import annotations

import ast
import copy
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lowtide._segments.liveness import Names, assigned_by, live_before, live_in_loop
from lowtide._segments.source import function_node, nested_codes

ROUTE, RUN_PART, UNBOUND = "_lowtide_route", "_lowtide_run_part", "_lowtide_unbound"
_NOTHING: Names = frozenset()


class Unbound:
    """The value of a variable that has none, so that every variable can be passed to a part."""


@dataclass(frozen=True)
class Source:
    """A function's tree, and the code that it compiles to."""

    tree: ast.FunctionDef
    code: types.CodeType

    @property
    def lines(self) -> range:
        return range(self.tree.body[0].lineno, (self.tree.body[-1].end_lineno or 0) + 1)


@dataclass(frozen=True)
class Split:
    driver: types.CodeType
    parts: list[Source]


def split(source: Source, lines: Collection[int]) -> Split:
    """Python runs the statements at those lines. With none, the function is halved."""
    tree = copy.deepcopy(source.tree)
    splitter = _Splitter(source.code, lines)
    if lines:
        body = splitter.block(tree.body, _NOTHING, _NOTHING)
    else:
        body = splitter.halves(tree.body, _NOTHING, _NOTHING)
    unset = sorted(splitter.variables - {argument.arg for argument in _parameters(tree.args)})
    tree.body = [*_unbinding(unset, tree.body[0]), *body]
    return Split(_compile(tree, source.code).code, splitter.parts)


def lines_of_loops(source: Source, headers: Collection[int]) -> Iterator[int]:
    """With the later lines that read a list which they fill."""
    for loop in ast.walk(source.tree):
        if not (isinstance(loop, ast.For) and loop.lineno in headers):
            continue
        yield from range(loop.lineno, (loop.end_lineno or 0) + 1)
        members = (node for node in ast.walk(loop) if isinstance(node, ast.Attribute))
        lists = {ast.unparse(node.value) for node in members if node.attr == "append"}
        names = (node for node in ast.walk(source.tree) if isinstance(node, ast.Name))
        yield from (n.lineno for n in names if n.id in lists and n.lineno > loop.lineno)


def bound(code: types.CodeType, like: types.FunctionType, **helpers: Any) -> types.FunctionType:
    """A part or a driver, with the globals and the closure of the function that it comes from."""
    cells = dict(zip(like.__code__.co_freevars, like.__closure__ or (), strict=True))
    cells |= {name: types.CellType(value) for name, value in {UNBOUND: Unbound, **helpers}.items()}
    closure = tuple(cells[name] for name in code.co_freevars)
    return types.FunctionType(code, like.__globals__, code.co_name, None, closure)


class _Splitter:
    def __init__(self, code: types.CodeType, lines: Collection[int]) -> None:
        self._code, self._lines = code, lines
        self.variables = frozenset(
            n for n in (*code.co_varnames, *code.co_cellvars) if n.isidentifier()
        )
        self.parts: list[Source] = []

    def block(self, statements: list[ast.stmt], after: Names, at_jump: Names) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        start = 0
        cuts = self._cuts(statements)
        for end, statement in enumerate(statements):
            if statement in cuts:
                live = live_before(statements[end:], after, at_jump)
                made += self._part(statements[start:end], live)
                live = live_before(statements[end + 1 :], after, at_jump)
                made.append(self._in_python(statement, live, at_jump, self.block))
                start = end + 1
        return made + self._part(statements[start:], after)

    def halves(self, statements: list[ast.stmt], after: Names, at_jump: Names) -> list[ast.stmt]:
        # A part ends in a `return` of its results, which is no statement of the user's.
        own = [s for s in statements if not hasattr(s, "is_added")]
        middle = len(own) // 2
        rest = statements[max(middle, 1) :]
        live = live_before(rest, after, at_jump)
        if middle == 0:
            return [self._in_python(statements[0], live, at_jump, self.block), *rest]
        return self.block(statements[:middle], live, at_jump) + self.block(rest, after, at_jump)

    def _cuts(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Those that no part can hold. A part cannot jump, and returns only if it always does."""
        cuts: list[ast.stmt] = []
        for statement in reversed(statements):
            may_return = not cuts and isinstance(statements[-1], ast.Return)
            exits = _exits(statement, in_loop=False)
            if self._has_line(statement) or not all(
                may_return and isinstance(node, ast.Return) for node in exits
            ):
                cuts.append(statement)
        return cuts

    def _has_line(self, statement: ast.stmt) -> bool:
        return any(statement.lineno <= line <= (statement.end_lineno or 0) for line in self._lines)

    def _in_python(
        self,
        statement: ast.stmt,
        after: Names,
        at_jump: Names,
        inner: Callable[..., list[ast.stmt]],
    ) -> ast.stmt:
        """Its own expressions run in Python, and its blocks are split in turn."""
        if not isinstance(statement, (ast.If, ast.With, ast.For, ast.While)):
            routed: ast.stmt = _Routing().visit(statement)
            return routed
        blocks = {"body": (after, at_jump), "orelse": (after, at_jump)}
        if isinstance(statement, (ast.For, ast.While)):
            turn = live_in_loop(statement, after, at_jump)
            blocks["body"] = turn, turn
        for name, value in ast.iter_fields(statement):
            if name in blocks:
                setattr(statement, name, inner(value, *blocks[name]))
            elif isinstance(value, ast.expr):
                setattr(statement, name, _Routing().visit(value))
        return statement

    def _part(self, statements: list[ast.stmt], after: Names) -> list[ast.stmt]:
        """What the driver runs in place of statements that leave their block only at its end."""
        if not any(map(_may_run_ops, statements)):
            return [_Routing().visit(statement) for statement in statements]
        first, last = statements[0], statements[-1]
        returns = isinstance(last, ast.Return)
        results = [] if returns else sorted(assigned_by(statements) & after & self.variables)
        inputs = sorted(live_before(statements, frozenset(results), _NOTHING) & self.variables)
        listed = "".join(f"{name}, " for name in results)
        ending = [] if returns else _parsed(f"return ({listed})", last)
        body = [_Unbinding().visit(statement) for statement in statements] + ending
        signature = ast.parse(f"lambda {', '.join(inputs)}: 0", mode="eval").body
        assert isinstance(signature, ast.Lambda)
        tree = function_node(self._code.co_name, _located(signature.args, first), body, first)
        self.parts.append(_compile(tree, self._code))

        call = f"{RUN_PART}({len(self.parts) - 1}, {', '.join(f'{n}={n}' for n in inputs)})"
        if returns:
            return _parsed(f"return {call}", first)
        # The driver must not hold a tensor that the part has replaced.
        stale = sorted((assigned_by(statements) & self.variables) - after)
        return _parsed(f"({listed}) = {call}", first) + _unbinding(stale, first)


class _Unbinding(ast.NodeTransformer):
    """Has `del` leave a variable that can still be passed on."""

    def visit_Delete(self, node: ast.Delete) -> list[ast.stmt]:
        names = [
            inner.id
            for inner in ast.walk(node)
            if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Del)
        ]
        return [node, *_unbinding(names, node)]

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            return node
        made = super().visit(node)
        # A list stands only inside another node, so a statement on its own gets a block.
        return (
            ast.copy_location(ast.If(ast.Constant(True), made, []), node)
            if isinstance(made, list)
            else made
        )


class _Routing(_Unbinding):
    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        route = ast.Call(ast.Name(ROUTE, ast.Load()), [node.func], [])
        node.func = ast.copy_location(route, node.func)
        return node


def _may_run_ops(statement: ast.stmt) -> bool:
    kinds = ast.Call, ast.BinOp, ast.UnaryOp, ast.AugAssign, ast.Subscript, ast.Compare
    return any(isinstance(node, kinds) for node in ast.walk(statement))


def _exits(node: ast.AST, in_loop: bool) -> Iterator[ast.AST]:
    if isinstance(node, ast.Return) or (
        isinstance(node, (ast.Break, ast.Continue)) and not in_loop
    ):
        yield node
    elif not isinstance(node, (ast.FunctionDef, ast.expr)):
        own = node.body if isinstance(node, (ast.For, ast.While)) else []
        for child in ast.iter_child_nodes(node):
            yield from _exits(child, in_loop or child in own)


def _parameters(args: ast.arguments) -> Iterator[ast.arg]:
    return (node for node in ast.iter_child_nodes(args) if isinstance(node, ast.arg))


def _located(node: Any, at: ast.stmt) -> Any:
    inner: Any
    for inner in ast.walk(node):
        if hasattr(inner, "lineno"):
            inner.lineno = inner.end_lineno = (
                at.end_lineno if isinstance(node, ast.Return) else at.lineno
            )
            inner.col_offset = inner.end_col_offset = 0
    return node


def _parsed(text: str, at: ast.stmt) -> list[ast.stmt]:
    """`text` holds only the names of variables, which the parser has read as such."""
    statement = _located(ast.parse(text).body[0], at)
    statement.is_added = True
    return [statement]


def _unbinding(names: Sequence[str], at: ast.stmt) -> list[ast.stmt]:
    return _parsed(" = ".join([*names, UNBOUND]), at) if names else []


def _compile(tree: ast.FunctionDef, like: types.CodeType) -> Source:
    """Inside a function that has the free variables of `like`, so that they stay free."""
    tree.name, tree.decorator_list, tree.returns = "_lowtide_function", [], None
    tree.args.defaults, tree.args.kw_defaults = [], [None] * len(tree.args.kwonlyargs)
    for parameter in _parameters(tree.args):
        parameter.annotation = None
    free = sorted({*like.co_freevars, ROUTE, RUN_PART, UNBOUND})
    module = ast.parse(f"def outer({', '.join(free)}): pass")
    module.body[0].body = [tree]  # type: ignore[attr-defined]
    compiled = compile(
        ast.fix_missing_locations(module), like.co_filename, "exec", dont_inherit=True
    )
    code = next(code for code in nested_codes(compiled) if code.co_name == tree.name)
    return Source(tree, code.replace(co_name=like.co_name))
