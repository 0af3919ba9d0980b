"""`prepare` breaks none of ONNX's own node tests that NVIDIA's parser took, or ONNX Runtime ran, before it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from e2e.cluster.shell import REPOSITORY
from e2e.simulation import gpus, host


def verdicts(directory: Path, processes: int, *modules: str) -> list[dict]:
    environment = os.environ | host.environment(directory, gpus.Fixture((gpus.l4(),)))
    reports = [directory / f"{index}.jsonl" for index in range(processes)]
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.unit.engine.onnx.node_cases", report, f"{index}/{processes}", *modules],
            cwd=REPOSITORY,
            env=environment,
        )
        for index, report in enumerate(reports)
    ]
    assert [worker.wait() for worker in workers] == [0] * processes
    return [json.loads(line) for report in reports for line in report.read_text().splitlines()]


def faults(found: list[dict]) -> list[str]:
    return [f"{v['name']} ({v['precision'] or 'default'}): {v['fault']}" for v in found if v.get("fault")]


def in_fp16(found: list[dict]) -> set[str]:
    return {verdict["in_fp16"] for verdict in found if verdict.get("in_fp16")}


def test_a_sample_of_the_node_tests_survives_prepare(tmp_path):
    found = verdicts(tmp_path, 1, "batch_normalization", "celu", "conv", "hammingwindow", "pad", "stft")

    assert faults(found) == []
    assert in_fp16(found) == {"BatchNormalization", "Conv", "Pad"}


@pytest.mark.long
def test_every_node_test_survives_prepare(tmp_path):
    found = verdicts(tmp_path, 2)

    refused = sum("refusal" in verdict for verdict in found)
    print(f"{len(found)} preparations, {refused} rightly refused; {len(in_fp16(found))} operators computed in FP16")
    assert faults(found) == []
    assert len(found) - refused > 4000
    assert len(in_fp16(found)) > 70
    assert "Attention" in in_fp16(found)
