"""The one-line edits that make mutants, and a seeded sample of them."""

import ast
import copy
import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

FOLDERS = ("core", "projections", "adapters")

_OPPOSITES = [(ast.Eq, ast.NotEq), (ast.Is, ast.IsNot), (ast.In, ast.NotIn), (ast.Lt, ast.GtE), (ast.Gt, ast.LtE)]
_OPPOSITES += [(ast.And, ast.Or), (ast.Add, ast.Sub), (ast.Mult, ast.Div)]
_OFF_BY_ONE = [(ast.Lt, ast.LtE), (ast.Gt, ast.GtE)]
_FUNCTIONS = {"min": "max", "max": "min", "any": "all", "all": "any"}
_NOT_RUN = ("annotation", "returns", "bases")  # the fields of a node that hold types


@dataclass(frozen=True)
class Mutant:
    id: str  # stays the same while its line does, wherever that moves in its file
    file: str
    line: int
    before: str
    after: str
    statement: range | None  # the lines that show that it ran; none if it runs on import

    def applied_to(self, source: str) -> str:
        lines = source.split("\n")
        lines[self.line - 1] = self.after
        return "\n".join(lines)

    def __str__(self) -> str:
        return f"{self.id} {self.file}:{self.line}\n    - {self.before.strip()}\n    + {self.after.strip()}"


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def every_mutant(checkout: Path) -> Iterator[Mutant]:
    for path in sorted(path for folder in FOLDERS for path in (checkout / folder).rglob("*.py")):
        yield from mutants_of(path.relative_to(checkout).as_posix(), path.read_text(encoding="utf-8"))


def shuffled(mutants: list[Mutant], seed: int) -> list[Mutant]:
    """One mutant of each line. Any beginning is a random sample, which edits to other lines hardly change."""
    by_line = {(each.file, each.line): each for each in sorted(mutants, key=lambda each: _hash(seed, "edit", each.id))}
    return sorted(by_line.values(), key=lambda each: _hash(seed, "line", each.id))


def mutants_of(file: str, source: str) -> Iterator[Mutant]:
    lines, seen, made = source.split("\n"), Counter[str](), set()
    for node, statement, function in _nodes(ast.parse(source), None, None):
        if node.lineno != node.end_lineno:
            continue
        before = lines[node.lineno - 1]
        head, tail = before.encode()[: node.col_offset].decode(), before.encode()[node.end_col_offset :].decode()
        for text in _replacements(node, statement, function):
            if (node.lineno, after := head + text + tail) not in made:
                made.add((node.lineno, after))
                seen[key := _hash(before.strip(), after.strip())] += 1
                ran = _own_lines(statement) if function else None
                yield Mutant(_hash(file, key, seen[key]), file, node.lineno, before, after, ran)


def _nodes(
    node: ast.AST, statement: ast.stmt | None, function: str | None
) -> Iterator[tuple[ast.expr | ast.stmt, ast.stmt, str | None]]:
    """Each node that runs, with its statement and the name of the function that it is in."""
    statement = node if isinstance(node, ast.stmt) else statement
    if isinstance(node, ast.JoinedStr | ast.Assert | ast.pattern) or _names_a_type(node):
        return
    if statement and isinstance(node, ast.expr | ast.stmt):
        yield node, statement, function
    for name, value in ast.iter_fields(node):
        inner = node.name if isinstance(node, ast.FunctionDef) and name == "body" else function
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and name not in _NOT_RUN:
                yield from _nodes(child, statement, inner)


def _names_a_type(node: ast.AST) -> bool:
    match node:
        case ast.If(test=ast.Name(id="TYPE_CHECKING")) | ast.Subscript(value=ast.Name(id="Literal")):
            return True
        case ast.Call(func=ast.Name(id="TypeVar")) | ast.Assign(targets=[ast.Name(id="__all__" | "__slots__")]):
            return True
    return False


def _own_lines(statement: ast.stmt) -> range:
    body = getattr(statement, "body", None)
    return range(
        statement.lineno, max(body[0].lineno if body else (statement.end_lineno or 0) + 1, statement.lineno + 1)
    )


def _replacements(node: ast.expr | ast.stmt, statement: ast.stmt, function: str | None) -> Iterator[str]:
    if isinstance(statement, ast.If) and node is statement.test:
        binds = any(isinstance(part, ast.NamedExpr) for part in ast.walk(node))
        yield from (f"({ast.unparse(node)}) {end}" for end in ("or True", "and False")) if binds else ("True", "False")
    # Leaving an attribute or a variable unset is a crash at its first use, which says little about the checks.
    if isinstance(node, ast.stmt) and function not in (None, "__init__") and _can_be_left_out(node):
        yield "pass"
    yield from (f"({ast.unparse(new)})" if not isinstance(new, str) else new for new in _changed(node))


def _can_be_left_out(node: ast.stmt) -> bool:
    match node:
        case (
            ast.Expr(value=ast.Call())
            | ast.Return(value=None)
            | ast.Assign(targets=[ast.Attribute() | ast.Subscript()])
        ):
            return True
    return isinstance(node, ast.AugAssign | ast.Delete | ast.Continue | ast.Break | ast.Raise)


def _changed(node: ast.AST) -> Iterator[ast.AST | str]:
    match node:
        case ast.Compare(ops=[operator]):
            yield from (_with(node, ops=[other]) for other in _partners(operator, _OPPOSITES + _OFF_BY_ONE))
        case ast.BinOp(op=operator):
            yield from (_with(node, op=other) for other in _partners(operator, _OPPOSITES))
        case ast.BoolOp(op=operator, values=values):
            yield from (_with(node, op=other) for other in _partners(operator, _OPPOSITES))
            yield from (_with(node, values=[kept for kept in values if kept is not gone]) for gone in values)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            yield operand
        case ast.IfExp(body=one, orelse=other):
            yield from (one, other)
        case ast.Yield() | ast.YieldFrom():
            yield "(yield from ())"
        case ast.Call(func=ast.Name(id=name)) if name in _FUNCTIONS:
            yield _with(node, func=ast.Name(_FUNCTIONS[name]))
        case ast.Constant(value=bool(value)):
            yield repr(not value)
        case ast.Constant(value=int(value) | float(value)):
            yield repr(value * 2 or 1)
        case ast.Constant(value=str(value)) if re.fullmatch(r"[\w.]*\w", value):  # a key or a status, and no message
            yield repr(f"{value}_")


def _partners(operator: ast.AST, pairs: list[tuple[type, type]]) -> list[ast.AST]:
    return [other() for pair in pairs for one, other in (pair, pair[::-1]) if isinstance(operator, one)]


def _with(node: ast.AST, **fields: object) -> ast.AST:
    new = copy.copy(node)
    vars(new).update(fields)
    return new
