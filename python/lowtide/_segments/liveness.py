"""Which variables some statements need and which they assign. A possible use counts as one."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence

Names = frozenset[str]


def read_by(nodes: Iterable[ast.AST]) -> Names:
    found = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
    return frozenset(found)


def assigned_by(statements: Iterable[ast.stmt]) -> Names:
    found = set()
    for node in (inner for statement in statements for inner in ast.walk(statement)):
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.FunctionDef(name=name):
                found.add(name)
            case ast.alias():
                found.add(node.asname or node.name.partition(".")[0])
            case (
                ast.ExceptHandler(name=str(name))
                | ast.MatchAs(name=str(name))
                | ast.MatchStar(name=str(name))
                | ast.MatchMapping(rest=str(name))
            ):
                found.add(name)
    return frozenset(found)


def live_before(statements: Sequence[ast.stmt], after: Names, at_jump: Names) -> Names:
    """`at_jump` is what is live where a `break` or `continue` among them leads."""
    for statement in reversed(statements):
        after = _live_before(statement, after, at_jump)
    return after


def live_in_loop(loop: ast.For | ast.While, after: Names, at_jump: Names) -> Names:
    """What is live at the end of its body, and wherever a jump in that body leads."""
    leaving = after | live_before(loop.orelse, after, at_jump)
    turn = live_before(loop.body, frozenset(), frozenset())
    if isinstance(loop, ast.While):
        return leaving | turn | read_by([loop.test])
    return leaving | (turn - _overwritten(loop.target)) | read_by([loop.target])


def _overwritten(target: ast.expr) -> Names:
    if isinstance(target, (ast.Tuple, ast.List)):
        return frozenset(name for item in target.elts for name in _overwritten(item))
    return frozenset([target.id] if isinstance(target, ast.Name) else [])


def _live_before(statement: ast.stmt, after: Names, at_jump: Names) -> Names:
    match statement:
        case ast.Assign():
            for target in statement.targets:
                after -= _overwritten(target)
        case ast.AnnAssign(value=ast.expr()):
            after -= _overwritten(statement.target)
        case ast.Return() | ast.Raise():
            after = frozenset()
        case ast.Break() | ast.Continue():
            return at_jump
        case ast.If():
            branches = (live_before(b, after, at_jump) for b in (statement.body, statement.orelse))
            return read_by([statement.test]).union(*branches)
        case ast.For():
            return live_in_loop(statement, after, at_jump) | read_by([statement.iter])
        case ast.While():
            return live_in_loop(statement, after, at_jump)
        case ast.With():
            return live_before(statement.body, after, at_jump) | read_by(statement.items)
        case _ if hasattr(statement, "body") or isinstance(statement, ast.Match):
            after |= at_jump
    return after | read_by([statement])
