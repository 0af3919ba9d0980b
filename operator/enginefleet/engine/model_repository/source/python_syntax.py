"""Finds syntax errors in a Python backend model, and in its own modules that it imports. No code is run."""

import ast
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.model_repository.source.layout import PYTHON, PYTHON_FILE, PYTHON_STUB, ModelDirectory

# Python 2 and 3.14 allow `except A, B`, but the stock image has 3.12.
_UNBRACKETED_EXCEPT = "multiple exception types"
_MAX_FILE_BYTES = 4 << 20


def check_python_syntax(root: Path, model: ModelDirectory, *, is_stock_image: bool) -> None:
    """Raises at the first syntax error that a served version of the model would meet as it loads."""
    if model.backend != PYTHON and model.config.runtime != PYTHON_FILE:
        return
    # A model that brings its own stub also brings its own Python.
    any_python = not is_stock_image or any(file.endswith(PYTHON_STUB) for file in model.files)
    entry = (model.backend == PYTHON and model.config.default_model_filename) or PYTHON_FILE
    for version in model.versions:
        _check_version(root / model.name, model.files, version, entry, any_python=any_python)


def _check_version(directory: Path, files: Collection[str], version: int, entry: str, *, any_python: bool) -> None:
    pending, unchecked = [f"{version}/{entry}"], set(files)
    while pending:
        file = pending.pop()
        if file not in unchecked or (directory / file).stat().st_size > _MAX_FILE_BYTES:
            continue
        unchecked.remove(file)
        tree = _check_file(directory, file, any_python=any_python)
        for statement in _imports(tree) if tree else ():
            pending += _candidate_files(statement, file, (str(version), "."))


def _check_file(directory: Path, file: str, *, any_python: bool) -> ast.AST | None:
    """Returns what `_parse` does, and turns its errors into failures that name the file."""
    source = (directory / file).read_bytes()
    try:
        with warnings.catch_warnings(action="ignore"):
            return _parse(source, file, any_python=any_python)
    except SyntaxError as error:
        line = f", line {error.lineno}" if error.lineno else ""
        raise Failure(Reason.PYTHON_MODEL_FAILED, f"{file}{line}: {type(error).__name__}: {error.msg}") from None
    except ValueError as error:  # such as for UTF-16
        raise Failure(Reason.PYTHON_MODEL_FAILED, f"{file} is no Python source in UTF-8: {error}") from None
    except (RecursionError, MemoryError):
        raise Failure(Reason.PYTHON_MODEL_FAILED, f"{file} is nested too deeply for Python's parser") from None


def _parse(source: bytes, file: str, *, any_python: bool) -> ast.AST | None:
    """Returns the syntax tree, or None for valid code in a syntax that is newer than this Python's."""
    try:
        tree = ast.parse(source, file)
    except SyntaxError as error:
        if error.msg.startswith(_UNBRACKETED_EXCEPT) and not any_python:
            raise
        _check_newer_syntax(source, error)
        return None
    compile(source, file, "exec", dont_inherit=True)  # only the compiler sees a `return` outside a function
    return tree


def _check_newer_syntax(source: bytes, error: SyntaxError) -> None:
    """Parses the source with LibCST, which reads every version, since the image's Python may be newer than ours."""
    import libcst  # it takes half a second to load

    try:
        libcst.parse_module(source)
    except libcst.ParserSyntaxError as found:
        # Python names the line that opens a bracket, and LibCST only where it gave up.
        if found.raw_line == error.lineno or "never closed" in error.msg:
            raise error from None
        message = found.message.removeprefix("parser error: ").partition(" at byte range")[0]
        raise SyntaxError(message, (error.filename, found.raw_line, None, None)) from None


def _imports(tree: ast.AST) -> Iterator[ast.Import | ast.ImportFrom]:
    """Yields the import statements outside any `if`. One inside may be for another Python, or never be reached."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield node
        elif not isinstance(node, ast.If | ast.expr):
            pending += ast.iter_child_nodes(node)


def _candidate_files(statement: ast.Import | ast.ImportFrom, file: str, search_path: Collection[str]) -> Iterator[str]:
    """Yields every file that an import statement in `file` could load."""
    module, level = getattr(statement, "module", None) or "", getattr(statement, "level", 0)
    names = [f"{module}.{alias.name}".strip(".").split(".") for alias in statement.names]
    modules = ["/".join(parts[: end + 1]) for parts in names for end in range(len(parts))]
    for base in PurePosixPath(file).parents[level - 1 : level] if level else search_path:
        for path in (PurePosixPath(base, name) for name in modules):
            yield from (f"{path}.py", f"{path}/__init__.py")
