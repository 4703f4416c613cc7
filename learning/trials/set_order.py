"""Putting the sets in a user's code into a known order.

A set of text has another order under each hash seed. But two members keep theirs under every second seed, so another
seed alone would often miss a set of two classes. Rising and falling order cannot both be the one that training had.
"""

import ast
import builtins
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from numbers import Number
from pathlib import Path
from types import CodeType
from typing import Any

from shardfit.learning.runtime.own_files import is_installed
from shardfit.learning.runtime.trees import leaves_of

_HOOK = "_shardfit_in_order"
_MAKERS = ("set", "frozenset", "union", "intersection", "difference", "symmetric_difference", "copy")
_OPERATORS = (ast.BitOr, ast.BitAnd, ast.BitXor, ast.Sub)


class SetOrder:
    """Makes the sets in a user's code iterate in rising or falling order.

    `is_used` tells whether the code has gone through a set whose order depends on the hash seed.
    """

    def __init__(self, *, is_falling: bool) -> None:
        self.is_used = False
        self._is_falling = is_falling
        self._classes: dict[type, type] = {kind: self._ordered_class(kind) for kind in (set, frozenset)}

    def impose(self) -> None:
        """Apply it to all of the user's code that is imported from now on. Call it only in a throwaway process."""
        get_code = SourceFileLoader.get_code

        def get_ordered_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            """Compile a file of the user's so that its sets iterate in order. Load installed packages as usual."""
            if name.partition(".")[0] == "shardfit" or is_installed(Path(loader.path)):
                return get_code(loader, name)
            # This neither reads nor writes cached bytecode.
            tree = _Hooking().visit(ast.parse(loader.get_data(loader.path), loader.path))
            code: CodeType = compile(ast.fix_missing_locations(tree), loader.path, "exec", dont_inherit=True)
            return code

        setattr(builtins, _HOOK, self._in_order)
        SourceFileLoader.get_code = get_ordered_code  # type: ignore[method-assign, assignment]

    def _in_order(self, value: Any) -> Any:
        """Turn a set or frozenset into its ordered subclass, and leave any other value as it is."""
        ordered = self._classes.get(type(value))
        return ordered(value) if ordered else value

    def _ordered_class(self, kind: Any) -> type:
        """Make a subclass of set or frozenset that iterates in order, and pickles as the plain class."""

        def iterate(members: Any) -> Iterator[Any]:
            """Iterate over a set in sorted order, if its own order could depend on the hash seed, and note that."""
            found = list(kind.__iter__(members))
            # Numbers have the same order in every process.
            if len(found) > 1 and not all(isinstance(leaf, Number) for _, leaf in leaves_of(found)):
                self.is_used = True
                found.sort(key=repr, reverse=self._is_falling)
            return iter(found)

        def reduce(members: Any) -> tuple[Any, ...]:
            """Pickle an ordered set as a plain set or frozenset."""
            return kind, (list(kind.__iter__(members)),)

        return type(kind.__name__, (kind,), {"__slots__": (), "__iter__": iterate, "__reduce__": reduce})


class _Hooking(ast.NodeTransformer):
    """Passes each expression that may make a new set through the hook."""

    def visit(self, node: ast.AST) -> Any:
        """Wrap a node in the hook if it may make a set, unless it goes straight into `sorted`."""
        # A pattern may hold only literals, such as 1 - 2j.
        if isinstance(node, ast.pattern):
            return node
        self.generic_visit(node)
        if isinstance(node, ast.expr) and _may_make_a_set(node):
            return ast.copy_location(ast.Call(ast.Name(_HOOK, ast.Load()), [node], []), node)
        if isinstance(node, ast.Call) and _name_of(node.func) == "sorted" and len(node.args) == 1 and not node.keywords:
            # The order does not matter there, and a set that is used costs a second process.
            (argument,) = node.args
            if isinstance(argument, ast.Call) and _name_of(argument.func) == _HOOK:
                node.args = argument.args
        return node


def _may_make_a_set(node: ast.expr) -> bool:
    """Tell whether an expression could give a new set: a literal, a comprehension, or a set's operator or method."""
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, _OPERATORS)
    if isinstance(node, ast.Call):
        return _name_of(node.func) in _MAKERS
    return isinstance(node, ast.Set | ast.SetComp)


def _name_of(function: ast.expr) -> str | None:
    """Return the name by which a function or method is called, or None if it is another kind of expression."""
    if isinstance(function, ast.Attribute):
        return function.attr
    return function.id if isinstance(function, ast.Name) else None
