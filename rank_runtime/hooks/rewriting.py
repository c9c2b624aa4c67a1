"""Rewriting the project's loops as they are compiled, so that each tells a `Site` of its course.

Files, line numbers and variables stay as they are. Whoever asks a function for its `__code__`, as numba, cloudpickle
and `torch.compile` do, gets it as it was written, and the function keeps that.
"""

import ast
import builtins
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any

SITES = "__reprise_sites__"
_LOOP = """
try:
    SITE.enter()
    LOOP
    SITE.after()
finally:
    SITE.leave()
"""
_BODY = """
try:
    if SITE.is_on:
        SITE.head()
    BODY
except SITE.skip:
    continue
except SITE.stop:
    break
"""
_PASSING = "try: pass\nexcept SITE.passes: raise"
_READ_NO_BYTECODE = ("inspect", "rank_runtime.")
_BUILT_IN_METHODS = {name for kind in (str, list, dict, set) for name in dir(kind)} - {"update"}
_Function = ast.FunctionDef | ast.AsyncFunctionDef
NewSite = Callable[[str, int, str, list[str]], Any]
"""It gets a file, a line, a label that other edits of the file leave alone, and the variables that a `for` sets."""


def rewrite_loops(is_projects: Callable[[str], bool], new_site: NewSite, on_rt: Callable[[], None]) -> None:
    """`on_rt` is called if a file of the project imports `rank_runtime`."""
    sites: list[Any] = vars(builtins).setdefault(SITES, [])
    get_code = SourceFileLoader.get_code
    originals: dict[int, tuple[CodeType, Callable[[], CodeType]]] = {}

    def get_rewritten(loader: SourceFileLoader, name: str) -> CodeType | None:
        if not is_projects(loader.path):
            return get_code(loader, name)
        source, num_sites = loader.get_data(loader.path), len(sites)

        def add_site(line: int, label: str, targets: list[str]) -> int:
            sites.append(new_site(loader.path, line, label, targets))
            return len(sites) - 1

        # Python has limits on nesting, and reports a mistake in the source best by itself.
        with suppress(SyntaxError, RecursionError):
            rewriter = _Rewriter(tree := ast.parse(source, loader.path), add_site)
            if "rank_runtime" in rewriter.imported.values():
                on_rt()
            elif rewriter.visit(tree) and len(sites) > num_sites:
                code: CodeType = compile(tree, loader.path, "exec", dont_inherit=True)
                as_written = cache(lambda: list(codes_in(loader.source_to_code(source, loader.path))))
                for each in codes_in(code):
                    if any(SITES in part.co_names for part in codes_in(each)):
                        originals[id(each)] = each, lambda each=each: _twin_of(each, as_written())  # type: ignore[misc]
                return code
        return get_code(loader, name)

    def show_as_written(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "object.__getattr__" and type(function := arguments[0]) is FunctionType:
            reader = str(sys._getframe(1).f_globals.get("__name__"))
            if not reader.startswith(_READ_NO_BYTECODE) and (found := originals.get(id(function.__code__))):
                function.__code__ = found[1]()

    SourceFileLoader.get_code = get_rewritten  # type: ignore[method-assign, assignment]
    sys.addaudithook(show_as_written)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield it, and that of all functions and classes which it defines."""
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from codes_in(each)


def _twin_of(code: CodeType, others: list[CodeType]) -> CodeType:
    place = code.co_qualname, code.co_firstlineno, code.co_freevars
    return next(
        (each for each in others if (each.co_qualname, each.co_firstlineno, each.co_freevars) == place), code
    )


class _Rewriter(ast.NodeTransformer):
    """It leaves a loop alone if that calls nothing which could train."""

    def __init__(self, tree: ast.Module, add_site: Callable[[int, str, list[str]], int]) -> None:
        self._add_site = add_site
        self._function, self._labels = "", Counter[str]()
        self.imported: dict[str, str] = {}
        """The package that each imported name comes from."""
        self._assigned: set[str] = set()
        self._functions: dict[str, list[_Function]] = {}
        for node in ast.walk(tree):
            match node:
                case ast.Import(names):
                    pairs = ((each.asname, each.name.partition(".")[0]) for each in names)
                    self.imported |= {alias or package: package for alias, package in pairs}
                case ast.ImportFrom(module, names, level):
                    package = "" if level or not module else module.partition(".")[0]
                    self.imported |= {each.asname or each.name: package for each in names}
                case ast.Name(name, ast.Store()) | ast.arg(name) | ast.ClassDef(name):
                    self._assigned.add(name)
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                    self._functions.setdefault(name, []).append(node)

    def _may_train(self, node: ast.AST, visited: set[str]) -> bool:
        calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
        return not all(self._is_harmless(each, visited) for each in calls)

    def _is_harmless(self, called: ast.expr, visited: set[str]) -> bool:
        owner = called
        while isinstance(owner, ast.Attribute):
            owner = owner.value
        name = owner.id if isinstance(owner, ast.Name) and owner.id not in self._assigned else ""
        if name in self.imported:
            return self.imported[name] in sys.stdlib_module_names or self.imported[name] == "numpy"
        if isinstance(called, ast.Attribute):
            return called.attr in _BUILT_IN_METHODS and called.attr not in self._functions
        if name in self._functions and name not in visited:
            visited.add(name)
            return not any(self._may_train(each, visited) for each in self._functions[name])
        return name in visited or hasattr(builtins, name)

    def visit_FunctionDef(self, node: _Function) -> ast.AST:
        # A generator's loops stand still while the training goes on, and a `forward` is part of one step.
        own = (each for statement in node.body for each in _walk_scope(statement))
        is_generator = any(isinstance(each, ast.Yield | ast.YieldFrom) for each in own)
        if not is_generator and node.name != "forward":
            outer, self._function = self._function, node.name
            self.generic_visit(node)
            self._function = outer
        return node

    def visit_AsyncFunctionDef(self, node: _Function) -> ast.AST:
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Count what `next` takes from a generator, which has no other way to tell its place."""
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name("next"), [ast.Name() | ast.Attribute() | ast.Subscript() as source, *_]):
                node.args[0] = _call(self._add_site(node.lineno, "", []), "pull", source)
        return node

    def visit_Try(self, node: ast.Try) -> ast.AST:
        catches_all = any(
            not each.type or ast.unparse(each.type) == "BaseException" for each in node.handlers
        )
        may_train = catches_all and any(self._may_train(each, set()) for each in node.body)
        self.generic_visit(node)
        if may_train:
            node.handlers[:0] = _from_template(_PASSING, self._add_site(node.lineno, "", []), node).handlers
        return node

    def _watch(self, loop: ast.For | ast.While) -> Any:
        may_train = any(self._may_train(each, set()) for each in loop.body)
        self.generic_visit(loop)
        if not may_train:
            return loop
        nodes = ast.walk(loop.target) if isinstance(loop, ast.For) else ()
        targets = [each.id for each in nodes if isinstance(each, ast.Name)]
        self._labels[label := " ".join([self._function, *targets])] += 1
        number = self._add_site(loop.lineno, f"{label} {self._labels[label]}", targets)
        outer, inner = (_from_template(each, number, loop) for each in (_LOOP, _BODY))
        inner.body[-1:], outer.body[1], loop.body = loop.body, loop, [inner]
        if isinstance(loop, ast.For):
            loop.iter = _call(number, "enter_for", loop.iter)
            del outer.body[0]
        return outer

    def visit_For(self, node: ast.For) -> Any:
        return self._watch(node)

    def visit_While(self, node: ast.While) -> Any:
        return self._watch(node)


def _walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in () if isinstance(node, _Function | ast.Lambda) else ast.iter_child_nodes(node):
        yield from _walk_scope(child)


def _from_template(template: str, number: int, place: ast.AST) -> Any:
    (tree,) = ast.parse(template.replace("SITE", f"{SITES}[{number}]")).body
    for node in ast.walk(tree):
        # On its first line only, or a debugger would also stop at its last.
        node.lineno = node.end_lineno = place.lineno  # type: ignore[attr-defined]
        node.col_offset = node.end_col_offset = place.col_offset  # type: ignore[attr-defined]
    return tree


def _call(number: int, method: str, argument: ast.expr) -> Any:
    call = _from_template(f"SITE.{method}()", number, argument).value
    call.args = [argument]
    return call
