"""A module's text as statements: a digest of each, with the names that it binds and those that it uses.

Digests ignore comments, docstrings and layout, and are the same under every version of Python.
"""

import ast
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

SPACE_METHODS = frozenset({"configs", "cost", "workload"})
"""They list and rank configs, and so change no config's time or result."""
_SPACE_ARGUMENTS = ("configs", "prune_configs_by")
_HARMLESS_DECORATORS = ("cache", "lru_cache", "dataclass")
BUILDER = re.compile(r"([A-Za-z_][\w.]*):([\w.]*)")
ANY = "*"
"""Among a statement's attributes, it stands for one of `self` whose name is only known at run time."""
_TUPLE_OR_ENUM = ("Enum", "Flag", "NamedTuple", "namedtuple", "tuple")
_UNKNOWN = "\0"
"""In a string, it marks a part that is only known at run time."""
_IGNORED_FIELDS = ("ctx", "kind", "type_comment")

Path = tuple[str, ...]
"""A dotted name. A relative module's begins with an empty part for each dot."""


@dataclass(eq=False)
class Statement:
    """One of a module's statements, one name of an import, or one member of a class that declares a space."""

    digest: str = ""
    names: set[str] = field(default_factory=set)
    """What it binds in the module."""
    member: str = ""
    """Its name in its class, if it is a member that counts only where some other code names it."""
    uses: set[Path] = field(default_factory=set)
    """The dotted names that appear in it."""
    attributes: set[str] = field(default_factory=set)
    """The names that it may look up on some object, which is how it reaches a `member`."""
    aliases: dict[str, set[Path]] = field(default_factory=dict)
    """The names that its imports bind, at any depth, with what each stands for."""
    imports: set[Path] = field(default_factory=set)
    packages: set[Path] = field(default_factory=set)
    """Those of which it names a module that is only known at run time."""
    is_space: bool = False
    """Whether it lists or ranks configs: one of `SPACE_METHODS`, or the configs of an `@autotune`."""
    has_effects: bool = False
    """Whether it may do more than bind its names, and so counts whenever its module does."""
    escapes: bool = False
    """Whether a launch may reach it without naming it: as a knob's value, a hook, or through a registry."""


class Outline:
    """A module's statements. Text that does not parse is one statement, with the digest of its bytes."""

    def __init__(self, text: bytes) -> None:
        self.statements: list[Statement] = []
        self.hooks: list[Statement] = []
        """What a list of configs may hand to a launch, and so counts: a `pre_hook`, or a builder's name."""
        self._strings: dict[str, str] = {"__package__": "."}
        """The module's text constants so far, from which the name of a builder may be put together."""
        try:
            for node in ast.parse(text).body:
                self._add(node)
        except (SyntaxError, ValueError, RecursionError):
            self.statements = [Statement(digest(text))]
        self.binders: dict[str, list[Statement]] = {}
        """For each of the module's names, the statements that bind or change it."""
        for statement in self.statements:
            for name in statement.names:
                self.binders.setdefault(name, []).append(statement)

    def _add(self, node: ast.stmt) -> None:
        if _is_blank(node):
            return
        if isinstance(node, ast.If) and _is_skipped_on_import(node):
            for other in node.orelse:
                self._add(other)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                self.statements.append(self._statement(type(node)(**{**vars(node), "names": [alias]})))
        elif isinstance(node, ast.ClassDef) and any(_bound(one) & SPACE_METHODS for one in node.body):
            self._add_members(node)
        else:
            self.statements.append(self._statement(node))
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant | ast.JoinedStr):
                self._strings.update(dict.fromkeys(_bound(node), self._template(node.value)))

    def _add_members(self, node: ast.ClassDef) -> None:
        """Add a class member by member, so that those which only its space uses can be left out."""
        self.statements.append(self._statement(ast.ClassDef(**{**vars(node), "body": []})))
        own = {name for member in node.body for name in _bound(member)} - SPACE_METHODS
        for member in (one for one in node.body if not _is_blank(one)):
            statement = self._statement(member)
            name = statement.names.pop() if len(statement.names) == 1 else ""
            statement.names, statement.is_space = {node.name}, name in SPACE_METHODS
            statement.has_effects, statement.escapes = True, False
            statement.attributes |= {path[0] for path in statement.uses} & own  # The body needs no `self`.
            # Any other member may be one that the tuner or Python calls.
            if statement.is_space or name.isupper() or (name.startswith("_") and not name.endswith("__")):
                statement.member, statement.names, statement.has_effects = name, set(), False
            self.statements.append(statement)

    def _statement(self, node: ast.AST) -> Statement:
        statement, parts = Statement(names=_bound(node), has_effects=_has_effects(node)), [""]
        self._visit(node, statement, parts)
        statement.digest = digest(" ".join(parts).encode())
        decorators = map(_last_name, getattr(node, "decorator_list", ()))
        statement.escapes = any(name not in _HARMLESS_DECORATORS for name in decorators) or any(
            _last_name(base).endswith(_TUPLE_OR_ENUM) for base in getattr(node, "bases", ())
        )
        return statement

    def _visit(self, node: object, statement: Statement, parts: list[str]) -> None:
        """Append the node's canonical form to `parts`, and note in `statement` what it uses."""
        if isinstance(node, list):
            parts.append("[")
            for item in node:
                self._visit(item, statement, parts)
            parts.append("]")
        elif not isinstance(node, ast.AST):
            parts.append(hex(node) if type(node) is int else ascii(node))
        elif isinstance(node, ast.Name | ast.Attribute) and (path := _path(node)):
            statement.uses.add(path)
            statement.attributes.update(path[1:])
            parts.append(".".join(path))
        elif not _is_blank(node):
            parts.append(f"({type(node).__name__}")
            for name, value in self._fields(node, statement):
                # Later versions of Python add fields, which are empty in code that all of them can parse.
                if value is not None and value != [] and name not in _IGNORED_FIELDS:
                    parts.append(name)
                    self._visit(value, statement, parts)
            parts.append(")")

    def _fields(self, node: ast.AST, statement: Statement) -> Iterator[tuple[str, object]]:
        """The node's fields as they count in a digest. What the node itself uses is noted in `statement`."""
        if isinstance(node, ast.Constant | ast.JoinedStr):
            self._note_text(self._template(node), statement)
            if isinstance(node, ast.JoinedStr):
                return iter([("values", _merged(node.values))])
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            self._note_text(self._template(node), statement)
        elif isinstance(node, ast.Attribute):
            statement.attributes.add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            _note_import(node, statement)
        elif isinstance(node, ast.keyword) and node.arg == "pre_hook":
            self.hooks.append(self._statement(node.value))
        elif isinstance(node, ast.Call) and _last_name(node) in ("import_module", "__import__") and node.args:
            self._note_text(f"{self._template(node.args[0])}:", statement)
        elif isinstance(node, ast.Call) and _last_name(node) == "getattr" and _is_any_member(node.args):
            statement.attributes.add(ANY)
        elif isinstance(node, ast.Call):  # A decorator may be applied by hand.
            return ast.iter_fields(ast.Call(**{**vars(node), "func": self._without_space(node.func)}))
        elif isinstance(node, ast.FunctionDef):
            decorators = [self._without_space(one) for one in node.decorator_list]
            return ast.iter_fields(ast.FunctionDef(**{**vars(node), "decorator_list": decorators}))
        return ast.iter_fields(node)

    def _without_space(self, decorator: ast.expr) -> ast.expr:
        """Takes the configs out of `@autotune(...)`, into a statement of their own."""
        if not (isinstance(decorator, ast.Call) and _last_name(decorator) == "autotune"):
            return decorator
        listed = [*decorator.args[:1], *(k.value for k in decorator.keywords if k.arg in _SPACE_ARGUMENTS)]
        space = self._statement(ast.Tuple(listed, ast.Load()))
        space.is_space = True
        self.statements.append(space)
        others = [keyword for keyword in decorator.keywords if keyword.arg not in _SPACE_ARGUMENTS]
        return ast.Call(decorator.func, decorator.args[1:], others)

    def _template(self, node: ast.expr) -> str:
        """A string's text, with a mark for each part that is only known at run time."""
        if isinstance(node, ast.JoinedStr):
            return "".join(map(self._template, node.values))
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            return self._template(node.left) + self._template(node.right)
        if isinstance(node, ast.FormattedValue):
            return self._template(node.value)
        if isinstance(node, ast.Name):
            return self._strings.get(node.id, _UNKNOWN)
        return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else _UNKNOWN

    def _note_text(self, text: str, statement: Statement) -> None:
        """A string may name an attribute, or a builder as `module:function`."""
        if text.isidentifier():
            statement.attributes.update({text} - SPACE_METHODS)
        elif match := BUILDER.fullmatch(text.replace(_UNKNOWN, "_").lstrip(".")):
            module = text.partition(":")[0].replace("..", ".", 1)
            known, unknown, _ = module.partition(_UNKNOWN)
            if unknown:
                statement.packages.add(tuple(known.split(".")[:-1]))
            else:
                statement.imports.add(path := (*module.split("."), *filter(None, match[2].split("."))))
                self.hooks += [Statement(imports={path})] * bool(match[2])


outline = lru_cache(maxsize=512)(Outline)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _is_blank(node: ast.AST) -> bool:
    """Whether it is a docstring, or does as little."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _is_skipped_on_import(node: ast.If) -> bool:
    """Whether it is for type checkers, or a script's own work. A script may declare its operator there."""
    if ast.unparse(node.test) in ("__name__ == '__main__'", "'__main__' == __name__"):
        return not any(isinstance(one, ast.ClassDef | ast.FunctionDef) for one in node.body)
    return _path(node.test)[-1:] == ("TYPE_CHECKING",)


def _bound(node: ast.AST) -> set[str]:
    """The names that a statement binds or changes in the scope that it stands in."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, ast.Expr):
        path = _path(node.value.func) if isinstance(node.value, ast.Call) else ()
        return {path[0]} if path[1:] in (("append",), ("extend",)) else set()
    if isinstance(node, ast.comprehension):
        return set()
    children = node.body if isinstance(node, ast.For) else ast.iter_child_nodes(node)
    return {name for child in children for name in _bound(child)}


def _is_any_member(args: list[ast.expr]) -> bool:
    """Whether `getattr` with these arguments takes a member of its own class by a name that is worked out."""
    is_own = len(args) > 1 and ast.unparse(args[0]) in ("self", "cls", "type(self)")
    return is_own and not isinstance(args[1], ast.Constant)


def _has_effects(node: ast.AST) -> bool:
    if isinstance(node, ast.Expr):
        return not _bound(node)
    if isinstance(node, ast.Attribute | ast.Subscript):
        return not isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return isinstance(node, ast.ClassDef)
    return any(map(_has_effects, ast.iter_child_nodes(node)))


def _path(node: ast.AST) -> Path:
    if isinstance(node, ast.Attribute):
        return (*start, node.attr) if (start := _path(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


def _last_name(node: ast.AST) -> str:
    return "".join(_path(node.func if isinstance(node, ast.Call) else node)[-1:])


def _merged(values: list[ast.expr]) -> list[ast.expr | str]:
    """The parts of an f-string. Python 3.12 splits its literal text in other places than 3.11."""
    merged: list[ast.expr | str] = []
    for value in values:
        if not isinstance(value, ast.Constant):
            merged.append(value)
        elif merged and isinstance(merged[-1], str):
            merged[-1] += str(value.value)
        elif value.value:
            merged.append(str(value.value))
    return merged


def _note_import(node: ast.Import | ast.ImportFrom, statement: Statement) -> None:
    for alias in node.names:
        target = bound_to = tuple(alias.name.split("."))
        if isinstance(node, ast.ImportFrom):
            module = ("",) * node.level + tuple(filter(None, (node.module or "").split(".")))
            target = bound_to = module if alias.name == "*" else module + target
        elif not alias.asname:
            bound_to = target[:1]
        statement.imports.add(target)
        statement.aliases.setdefault(alias.asname or alias.name.partition(".")[0], set()).add(bound_to)
