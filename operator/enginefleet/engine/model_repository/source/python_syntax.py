"""Find a syntax error in a Python model, or in a module of its own that it imports. Nothing is run."""

import ast
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.model_repository.source.layout import PYTHON, PYTHON_FILE, PYTHON_STUB, ModelDirectory

_ONLY_IN_NEWEST = "multiple exception types"  # Python 2 and 3.14 allow `except A, B`, and the stock image has 3.12
_LARGEST_BYTES = 4 << 20


def check_python_syntax(root: Path, model: ModelDirectory, *, is_stock_image: bool) -> None:
    if model.backend != PYTHON and model.config.runtime != PYTHON_FILE:
        return
    has_stub = any(file.endswith(PYTHON_STUB) for file in model.files)
    may_be_newest, files = has_stub or not is_stock_image, set(model.files)
    entry = model.config.default_model_filename if model.backend == PYTHON else None
    for version in model.versions:
        pending, seen = [f"{version}/{entry or PYTHON_FILE}"], set()
        while pending:
            file = pending.pop()
            if file in files and file not in seen and (root / model.name / file).stat().st_size <= _LARGEST_BYTES:
                seen.add(file)
                tree = _checked((root / model.name / file).read_bytes(), file, may_be_newest=may_be_newest)
                pending += _imported(tree, file, (str(version), ".")) if tree else ()


def _checked(source: bytes, file: str, *, may_be_newest: bool) -> ast.AST | None:
    """None for a sound file in a syntax that is newer than this Python's."""
    try:
        with warnings.catch_warnings(action="ignore"):
            try:
                tree = ast.parse(source, file)
            except SyntaxError as error:
                if error.msg.startswith(_ONLY_IN_NEWEST) and not may_be_newest:
                    raise
                _check_newer_syntax(source, error)
                return None
            compile(source, file, "exec", dont_inherit=True)  # only the compiler sees a `return` outside a function
            return tree
    except SyntaxError as error:
        line = f", line {error.lineno}" if error.lineno else ""
        raise Failure(Reason.PYTHON_MODEL_FAILED, f"{file}{line}: {type(error).__name__}: {error.msg}") from None
    except ValueError as error:  # as for UTF-16
        raise Failure(Reason.PYTHON_MODEL_FAILED, f"{file} is no Python source in UTF-8: {error}") from None
    except (RecursionError, MemoryError):
        raise Failure(Reason.PYTHON_MODEL_FAILED, f"{file} is nested too deeply for Python's parser") from None


def _check_newer_syntax(source: bytes, error: SyntaxError) -> None:
    """The image's Python may be newer than ours, and LibCST reads every version."""
    import libcst  # it takes half a second to load

    try:
        libcst.parse_module(source)
    except libcst.ParserSyntaxError as found:
        # Python names the line that opens a bracket, and LibCST only where it gave up.
        if found.raw_line == error.lineno or "never closed" in error.msg:
            raise error from None
        message = found.message.removeprefix("parser error: ").partition(" at byte range")[0]
        raise SyntaxError(message, (error.filename, found.raw_line, None, None)) from None


def _imported(node: ast.AST, file: str, roots: Collection[str]) -> Iterator[str]:
    """The files that it may mean. An import under an `if` may be for another Python, or never be reached."""
    pending = [node]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import | ast.ImportFrom):
            module, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
            for base in PurePosixPath(file).parents[level - 1 : level] if level else roots:
                for parts in (f"{module}.{alias.name}".strip(".").split(".") for alias in node.names):
                    for path in (PurePosixPath(base, *parts[: end + 1]) for end in range(len(parts))):
                        yield from (f"{path}.py", f"{path}/__init__.py")
        elif not isinstance(node, ast.If | ast.expr):
            pending += ast.iter_child_nodes(node)
