"""A subprocess's results are read by root, so they may name nothing outside."""

import pytest
from pydantic import ValidationError

from enginefleet.agent.sandbox.results import copy_results
from enginefleet.engine.triton.repository import Repository


@pytest.fixture
def work(tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/token").write_text("secret")
    (tmp_path / "work/vision").mkdir(parents=True)
    (tmp_path / "work/vision/model.engine").write_text("plan")
    return tmp_path / "work"


def test_nested_files_are_copied_and_linked_directories_are_not(work, tmp_path):
    (work / "linked").symlink_to(tmp_path / "private")
    for top in (work, work / "linked"):
        copy_results(top, tmp_path / "copy")
    assert [path.read_text() for path in (tmp_path / "copy").rglob("*") if path.is_file()] == ["plan"]


def test_a_linked_file_is_refused(work, tmp_path):
    (work / "vision/rank0.engine").symlink_to(tmp_path / "private/token")
    with pytest.raises(OSError, match="symbolic links"):
        copy_results(work, tmp_path / "copy")


@pytest.mark.parametrize("path", ["/etc/passwd", "../other", "a/../../other", "", "//etc"])
def test_a_repository_names_no_path_outside(path):
    for fields in ({"texts": {path: ""}}, {"engine_files": {"a": path}}, {"source_files": {path: "a"}}):
        with pytest.raises(ValidationError, match="leads out"):
            Repository(**fields)
