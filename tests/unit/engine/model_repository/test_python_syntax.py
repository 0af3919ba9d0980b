"""Syntax errors in Python models: `validate` names the line, and so does a pod."""

import pytest

from enginefleet.serving.tracebacks import python_failure
from tests.unit.engine.model_repository.repositories import imported_spec, saved, validate

OF_PYTHON_312 = """type Rows[T] = list[T]
class Batch[T: (list[int], str)]:
    def first[U](self, row):  # isn't [a] string
        return f"{row["name"]!r:>{row["width"]}} {{ \\N{BULLET} {"\\n".join(f"{n=}" for n in row)}" f'{
            row[1:] != {1: 2}  # since 3.12
        }'
"""


def fault(directory, code, files=None, **spec):
    problems = validate(saved(directory, {"before/1/model.py": code, **(files or {})}), **spec)["problems"]
    assert [problem["reason"] for problem in problems] in ([], ["PythonModelFailed"])
    return problems[0]["message"].removeprefix("model 'before': ") if problems else None


@pytest.mark.parametrize(
    ("code", "start"),
    [
        ("import os\n\ndef execute(self:\n    pass\n", "1/model.py, line 3: SyntaxError"),
        ("if True:\r\npass\r\n", "1/model.py, line 2: IndentationError"),
        ("x = 1\nreturn x\n", "1/model.py, line 2: SyntaxError: 'return' outside"),
        ('x = 1\nprint(f"{x +}")\n', "1/model.py, line 2: "),
        ('x = 1\nprint(f"{x")\n', "1/model.py, line 2: "),
        ('x = 1\nprint(f"{x}"\n', "1/model.py, line 2: "),
        ('x = 1\nprint(f"{x:.2f", f"{x}")\n', "1/model.py, line 2: "),
        ("try: pass\nexcept OSError, error: pass\n", "1/model.py, line 2: "),
        (f"{OF_PYTHON_312}print 'ready'\n", "1/model.py, line 7: "),
        ("x = 'é'\n".encode("latin-1"), "1/model.py"),
        ("x = 1\n".encode("utf-16"), "1/model.py"),
        ("x = " + "-" * 100_000 + "1", "1/model.py"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_syntax_error_is_named_by_its_line(tmp_path, code, start):
    assert fault(tmp_path, code).startswith(start)
    assert start in imported_spec(tmp_path)[1]


@pytest.mark.parametrize(
    "code",
    [OF_PYTHON_312, "\ufeffx = '\\d'\r\n", "# coding: latin-1\nx = 'é'\n".encode("latin-1")],
    ids=["3.12", "", ""],
)
def test_what_the_images_python_reads_passes(tmp_path, code):
    assert fault(tmp_path, code) is None


def test_another_runtime_or_an_own_stub_may_have_the_newest_python(tmp_path):
    code = "try: x = 1\nexcept OSError, KeyError: pass\n"
    assert fault(tmp_path, code)
    assert fault(tmp_path, code, runtime="ours") is None
    assert fault(tmp_path, code, {"before/triton_python_backend_stub": b""}) is None


def test_only_the_modules_that_the_model_imports_are_read(tmp_path):
    files = {"before/text/__init__.py": "from . import clean", "before/text/clean.py": "\n(", "before/1/old.py": "("}
    assert fault(tmp_path, "import numpy\nif False:\n    import old\n", files) is None
    assert fault(tmp_path, "def load():\n    from text import tidy\n", files).startswith("text/clean.py, line 2: ")


@pytest.mark.parametrize("quote", ['"', ""])
@pytest.mark.parametrize(
    "error",
    ["SyntaxError: invalid syntax (model.py, line 2)", "AttributeError: module '1.model' has no attribute 'Model'"],
)
def test_a_pod_names_an_exception_that_has_no_traceback(quote, error):
    log = [
        f"E0101 00:00:00.1 7 x.cc:1] {quote}failed to load 'pre' version 1: Internal: {error}{quote}\n",
        "error: x\n",
    ]
    found = python_failure(log)
    assert found["reason"] == "PythonModelFailed"
    assert found["evidence"] == [error]
