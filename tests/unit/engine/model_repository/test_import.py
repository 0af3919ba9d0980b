"""`enginefleet import` of a repository."""

import yaml
from click.testing import CliRunner

from e2e.models import tiny
from enginefleet.cli.main import main
from tests.unit.engine.model_repository.repositories import saved


def imported(*arguments, given=None):
    result = CliRunner().invoke(main, ["import", *map(str, arguments)], input=given, catch_exceptions=False)
    if result.exit_code:
        return None, result.stderr
    assert CliRunner().invoke(main, ["validate", "-"], input=result.stdout).exit_code == 0
    return yaml.safe_load(result.stdout), result.stderr


def test_a_repository_keeps_on_onnx_runtime_what_tensorrt_cannot_take(tmp_path):
    directory = saved(tmp_path / "My_Models", {"odd/1/model.onnx": tiny.unknown_operator().SerializeToString()})
    assert "--storage-uri" in imported(directory)[1]
    manifest, notes = imported(directory, "--storage-uri=pvc://claim/models", "-n", "search")
    assert manifest["metadata"] == {"name": "my-models", "namespace": "search"}
    assert manifest["spec"]["models"] == {"odd": {"backend": "onnxruntime"}}
    assert "an engine for model 'odd'" in notes
