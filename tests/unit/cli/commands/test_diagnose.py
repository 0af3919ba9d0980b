"""`enginefleet diagnose`: its inputs, outputs and errors."""

import gzip
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from enginefleet.cli.commands.diagnose import diagnose
from enginefleet.diagnosis import Reason

LINE = "OSError: [Errno 28] No space left on device"


@pytest.mark.parametrize("arguments", [["--output", "json"], ["-", "-o", "json"]])
def test_json_from_standard_input(arguments: list[str]) -> None:
    result = CliRunner().invoke(diagnose, arguments, input=LINE)
    assert result.exit_code == 0
    assert json.loads(result.stdout) == {
        "reason": "DiskFull",
        "evidence": [LINE],
        "remedy": Reason.DISK_FULL.remedy,
    }


def test_text_from_a_file(tmp_path: Path) -> None:
    (tmp_path / "build.log").write_text(LINE)
    result = CliRunner().invoke(diagnose, [str(tmp_path / "build.log")])
    assert result.exit_code == 0
    assert result.stdout.startswith(f"Reason: DiskFull\n\nEvidence:\n  {LINE}\n\nRemedy:\n")


def test_nothing_failed() -> None:
    assert "No failure" in CliRunner().invoke(diagnose, input="[I] ready").stdout
    result = CliRunner().invoke(diagnose, ["-o", "json"], input="[I] ready")
    assert json.loads(result.stdout) == {"reason": None, "evidence": [], "remedy": None}


@pytest.mark.parametrize("damage", [lambda data: data[:-12], lambda data: data[:10] + b"\xff" * 20])
def test_a_damaged_gzipped_log_is_an_error(damage) -> None:
    result = CliRunner().invoke(diagnose, input=damage(gzip.compress(LINE.encode())))
    assert result.exit_code == 1
    assert "Cannot read the log" in result.stderr


def test_a_missing_file_is_an_error(tmp_path: Path) -> None:
    result = CliRunner().invoke(diagnose, [str(tmp_path / "absent.log")])
    assert result.exit_code != 0
    assert "absent.log" in result.stderr


@pytest.mark.parametrize("log", [b"", b" \r\n\t\n", b"\xef\xbb\xbf", "\r\n".encode("utf-16"), gzip.compress(b"\n")])
def test_an_empty_log_is_not_called_healthy(log: bytes) -> None:
    result = CliRunner().invoke(diagnose, input=log)
    assert result.exit_code == 0
    assert "the log is empty" in result.stdout
    assert "No failure" not in result.output
    result = CliRunner().invoke(diagnose, ["-o", "json"], input=log)
    assert json.loads(result.stdout) == {"reason": None, "evidence": [], "remedy": None, "empty": True}
