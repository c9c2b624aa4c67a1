"""The variables of a running function or a suspended generator: which of them matter, and how they are set."""

import ast
import bisect
import ctypes
import dis
import gc
import inspect
import itertools
import linecache
import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any

from rank_runtime.hooks.rewriting import codes_in

_READ_ALL = {"locals", "globals", "eval", "exec"}
_NEVER_GO_ON = ("RETURN_VALUE", "RETURN_CONST", "RERAISE", "RAISE_VARARGS", "JUMP_FORWARD", "JUMP_BACKWARD")
_OF_VARIABLES = ("FAST", "NAME", "GLOBAL", "DEREF")


def variables_of(frame: FrameType) -> dict[str, Any]:
    own = frame.f_locals
    found = dict(own)
    _drop_copy(own, frame)
    return found


def set_variable(frame: FrameType, name: str, value: Any) -> None:
    own = frame.f_locals
    own[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    _drop_copy(own, frame)


def _drop_copy(own: Any, frame: FrameType) -> None:
    """Before 3.13, `f_locals` is a copy of a function's variables, which would keep the step's tensors alive."""
    # The references are the frame's, the caller's, ours and the call's, unless the program has kept `locals()`.
    if type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(own) == 4:
        own.clear()


def dead_variables(code: CodeType, *offsets: int) -> set[str]:
    """Return the variables that the code will not read before it sets them again, from any of these instructions."""
    starts, live, stored = _liveness(code)
    needed = frozenset().union(*(live[bisect.bisect(starts, each) - 1] for each in offsets))
    return set() if needed & _READ_ALL else set(stored - needed)


@cache
def _liveness(code: CodeType) -> tuple[list[int], list[frozenset[str]], frozenset[str]]:
    """Return each instruction's offset, the names that are live before it, and those that only this code uses."""
    steps = list(dis.get_instructions(code))
    indices = {each.offset: index for index, each in enumerate(steps)}
    uses = [_reads_and_writes(each) for each in steps]
    after: list[list[int]] = [
        [
            *([] if each.opname.startswith(_NEVER_GO_ON) else [index + 1][: len(steps) - index - 1]),
            *([indices[each.argval]] if each.opcode in dis.hasjrel else []),
        ]
        for index, each in enumerate(steps)
    ]
    handlers: list[list[int]] = [[] for _ in steps]
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        target = indices[entry.target]
        # If a `with` were taken to swallow exceptions, nothing that is set inside one would ever be dead.
        if "WITH_EXCEPT_START" not in [each.opname for each in steps[target : target + 2]]:
            for offset in indices.keys() & range(entry.start, entry.end):
                handlers[indices[offset]] = [target]
    live, has_grown = [frozenset[str]()] * len(steps), True
    while has_grown:
        has_grown = False
        for index in reversed(range(len(steps))):
            reads, writes = uses[index]
            later = frozenset().union(*(live[each] for each in after[index])) - writes
            now = later.union(reads, *(live[each] for each in handlers[index]))
            has_grown, live[index] = has_grown or now != live[index], now
    shared = {*code.co_cellvars, *code.co_freevars}
    if not code.co_flags & inspect.CO_OPTIMIZED:
        shared.update(name for each in codes_in(code) if each is not code for name in _globals_read(each))
    stored = frozenset(code.co_varnames).union(*(writes for _, writes in uses))
    return list(indices), live, frozenset() if "globals" in shared else stored - shared


def _globals_read(code: CodeType) -> Iterator[str]:
    return (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))


def _reads_and_writes(step: dis.Instruction) -> tuple[frozenset[str], frozenset[str]]:
    words = step.opname.split("_")
    actions = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
    if not actions or not any(word in _OF_VARIABLES for word in words):
        return frozenset(), frozenset()
    # Since 3.13, one instruction may handle two variables.
    pairs = list(zip(actions, step.argval if len(actions) > 1 else [step.argval], strict=True))
    writes = frozenset(name for action, name in pairs if action == "STORE")
    return frozenset(name for action, name in pairs if action != "STORE") - writes, writes


@cache
def holds_a_result(code: CodeType, offset: int) -> bool:
    """Whether the statement that makes the call at `offset` has made another first, as `f(g(), h())` has at `h`.

    That one's result lies on Python's stack, where nothing can read it.
    """
    line, last_line, column, last_column = next(itertools.islice(code.co_positions(), offset // 2, None))
    tree: ast.AST = ast.parse("".join(linecache.getlines(code.co_filename)))
    if None in (start := (line, column)) or None in (end := (last_line, last_column)):
        return False

    def encloses(node: Any) -> bool:
        return (node.lineno, node.col_offset) <= start and end <= (node.end_lineno, node.end_col_offset)

    around = [each for each in ast.walk(tree) if isinstance(each, ast.stmt) and encloses(each)]
    calls: list[Any] = [each for own in around[-1:] for each in ast.walk(own) if isinstance(each, ast.Call)]
    return any((each.end_lineno, each.end_col_offset) <= start for each in calls)


def iterators_in(iterator: Any) -> list[Any]:
    """Return the iterators that this one holds itself. Those of a generator's `for` loops are among them."""
    parts = gc.get_referents(iterator)
    parts += [item for each in parts if type(each) in (tuple, dict) for item in gc.get_referents(each)[:32]]
    return list({id(each): each for each in parts if hasattr(type(each), "__next__")}.values())
