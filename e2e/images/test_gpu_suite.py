"""tests/gpu, in the simulated builder image over the simulated driver, so that it cannot rot unseen."""

import shutil
from importlib import metadata
from xml.etree import ElementTree

import pytest

from e2e.cluster.image_builder import run_in
from e2e.cluster.shell import REPOSITORY
from e2e.images import product
from e2e.simulation import gpus, libraries

_PYTEST = ("pytest", "pytest-timeout", "pluggy", "iniconfig", "pygments")  # pure Python, so any interpreter will do


@pytest.mark.parametrize(
    ("selection", "modules"),
    [
        pytest.param(
            "not minilm and not tuning", ("checks", "faults", "pipeline"), id="engines"
        ),  # MiniLM needs the network
        pytest.param("tuning", ("tuning",), id="tuning", marks=pytest.mark.long),
    ],
)
def test_the_tests_for_real_gpus_pass_on_a_simulated_one(tmp_path, selection, modules):
    for distribution in map(metadata.distribution, _PYTEST):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            found = distribution.locate_file(top)
            (shutil.copytree if found.is_dir() else shutil.copy)(found, tmp_path / top)
    card = gpus.l4().but(pass_milliseconds=30) if "tuning" in modules else gpus.l4()
    fixture = gpus.Fixture((card,))
    fixture.write(tmp_path / "gpus.json")
    row = f"{card.uuid}, {card.name}, 8.9, {card.memory_mib}, {fixture.driver_version}, [N/A], Default"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{row}'\n")
    for path in (tmp_path / "nvidia-smi", tmp_path):
        path.chmod(0o755)
    volumes = {tmp_path: "/job", libraries.driver(libraries.for_images): "/driver:ro"}
    volumes |= {REPOSITORY / name: f"/src/{name}:ro" for name in ("tests", "pyproject.toml")}
    environment = {"LD_LIBRARY_PATH": "/driver", gpus.PATH_VARIABLE: "/job/gpus.json", "PYTHONPATH": "/job"}
    run = f"/opt/enginefleet/bin/python -m pytest tests/gpu -k '{selection}' -p no:cacheprovider --junitxml=/job/out"

    run_in(product.builder_image(), volumes, environment, "sh", "-c", f"cd /src && PATH=$PATH:/job {run} >&2")

    cases = ElementTree.parse(tmp_path / "out").iter("testcase")
    ran = {case.get("classname") for case in cases if case.find("skipped") is None}
    assert ran == {f"tests.gpu.test_{name}" for name in modules}
