"""The package works when installed outside the checkout, with only its own dependencies."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from e2e.cluster import toolchain
from e2e.cluster.shell import REPOSITORY, run, wait_until
from e2e.simulation import bases, gpus, host

_UV = (sys.executable, "-m", "uv")
_RUNTIME = {"tritonImage": "triton", "tensorrtVersion": bases.TENSORRT_VERSION}


@pytest.fixture(scope="module")
def project(tmp_path_factory) -> Path:
    """A repository of the working tree's package, committed or not."""
    copy = tmp_path_factory.mktemp("project")
    shutil.copytree(REPOSITORY / "operator", copy / "operator", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, copy)
    git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.test", "-c", "commit.gpgSign=no")
    for step in (("init",), ("add", "."), ("commit", "--message=Package")):
        run(*git, *step)
    return copy


def install(requirement: str, environment: Path) -> Path:
    run(*_UV, "venv", "--python", sys.executable, environment)
    run(*_UV, "pip", "install", "--python", environment, "--constraint", REPOSITORY / "constraints.txt", requirement)
    return environment / "bin"


@pytest.fixture(scope="module")
def installed(project, tmp_path_factory) -> Path:
    """With the extra that an agent needs."""
    directory = tmp_path_factory.mktemp("from-wheel")
    run(*_UV, "build", "--wheel", "--python", sys.executable, "--out-dir", directory, project)
    return install(f"{next(directory.glob('*.whl'))}[builder]", directory / "venv")


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@contextmanager
def running(*command: str | Path, env: dict[str, str], cwd: Path):
    with subprocess.Popen(command, env=env, cwd=cwd) as process:
        try:
            yield process
        finally:
            process.kill()


def test_it_installs_from_a_git_url(project, installed, tmp_path):
    programs = install(f"git+{project.as_uri()}", tmp_path / "venv")

    assert run(programs / "kubectl-enginefleet", "validate", REPOSITORY / "examples/minilm.yaml").endswith("valid\n")
    from_git, from_wheel = (next(bin.parent.glob("lib/*/site-packages/enginefleet")) for bin in (programs, installed))
    files = [{p.relative_to(root) for p in root.rglob("*.py")} for root in (from_git, from_wheel)]
    assert not list(from_git.parent.glob("onnxruntime*"))
    assert files[0] == files[1] == {p.relative_to(project / "operator/enginefleet") for p in project.rglob("*.py")}


def test_the_cli_and_the_operator_import_no_gpu_or_model_library(installed):
    script = "import sys, enginefleet.cli.main, enginefleet.controller.main; print(*sys.modules)"
    modules = set(run(installed / "python", "-I", "-c", script).split())
    assert "kopf" in modules
    assert not modules & {"pynvml", "tensorrt_bindings", "tritonclient", "onnxruntime", "onnx", "numpy"}


def test_its_agent_and_operator_label_a_node(installed, kubeconfig, tmp_path):
    kubectl = (toolchain.binary("kubectl"), f"--kubeconfig={kubeconfig}", f"--cache-dir={tmp_path / 'kubectl'}")
    env = os.environ | {"KUBECONFIG": str(kubeconfig)}
    settings = {"namespace": "wheel", "image": "operator", "runtimes": {"default": _RUNTIME}}
    operator = ["--settings", json.dumps(settings), "--metrics-port", free_port(), "--health-port", free_port()]
    agent = ["--node=wheel", "--runtime", json.dumps(_RUNTIME), "--cache", tmp_path / "cache", "--port", free_port()]
    driver = host.environment(tmp_path, gpus.Fixture((gpus.rtx_3090(),)))
    objects = [{"apiVersion": "v1", "kind": kind, "metadata": {"name": "wheel"}} for kind in ("Namespace", "Node")]
    run(*kubectl, "create", "--filename=-", input="\n".join(map(json.dumps, objects)))

    def labels() -> dict[str, str]:
        assert [process.poll() for process in processes] == [None, None]
        return json.loads(run(*kubectl, "get", "node/wheel", "--output=json"))["metadata"].get("labels", {})

    with ExitStack() as stack:
        stack.callback(run, *kubectl, "delete", "--ignore-not-found", "node/wheel", "gpunode/wheel")
        processes = [
            stack.enter_context(running(installed / "enginefleet", *words, env=env | extra, cwd=tmp_path))
            for words, extra in ((["operator", *operator], {}), (["agent", *agent], driver))
        ]
        wait_until("the node's label", lambda: "enginefleet.dev/sm" in labels(), timeout=60)
        assert labels().items() >= {"enginefleet.dev/sm": "86", "enginefleet.dev/sm-86": "true"}.items()
