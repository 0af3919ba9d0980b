"""Triton repositories as files by their paths, and a registry from which the cluster fetches them."""

import io
import json
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import yaml

from e2e.cluster.shell import REPOSITORY, run
from e2e.harness.fleet import CLI, Json, connect
from e2e.harness.lab import Lab
from e2e.models import minilm
from e2e.simulation.packages import IMAGE_PYTHON
from tests.servers.registry import RegistryServer, docker_config, tar

Files = dict[str, bytes | str]

EXAMPLE = REPOSITORY / "examples/embedder"
EXAMPLE_SPEC = yaml.safe_load(EXAMPLE.with_suffix(".yaml").read_text())["spec"]


def example() -> Files:
    """Filled as its README says."""
    files: Files = {str(path.relative_to(EXAMPLE)): path.read_bytes() for path in EXAMPLE.rglob("*") if path.is_file()}
    downloaded = {"minilm/1/model.onnx": "onnx/model.onnx", "tokenizer/1/tokenizer.json": "tokenizer.json"}
    return files | {name: (minilm.files() / original).read_bytes() for name, original in downloaded.items()}


def with_edited_code(files: Files) -> Files:
    """Of the example: the embedding has the other sign, and the ensemble gives it under another name."""
    return files | {
        "pooling/1/model.py": files["pooling/1/model.py"].replace(b"= summed /", b"= -summed /"),
        "embedder/config.pbtxt": files["embedder/config.pbtxt"]
        .replace(b'name: "embedding"', b'name: "vector"')
        .replace(b'value: "embedding"', b'value: "vector"'),
    }


def write(directory: Path, files: Files) -> Path:
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(_bytes(content))
    return directory


def digest(directory: Path) -> str:
    """As `enginefleet validate` prints it."""
    return json.loads(run(CLI, "validate", EXAMPLE.with_suffix(".yaml"), "--model", directory, "-o", "json"))["digest"]


def packed_environment(module: str, code: str) -> bytes:
    """As with conda-pack's, `bin/activate` puts its Python first on the PATH. Triton ignores a PYTHONPATH."""
    texts = {
        "bin/activate": 'export PATH="$(dirname "${BASH_SOURCE[0]}"):$PATH"\n',
        "bin/python3": '#!/bin/sh\nexec /usr/bin/python3 "$@"\n',
        "pyvenv.cfg": "home = /usr/bin\ninclude-system-site-packages = true\n",
        f"lib/python{IMAGE_PYTHON}/site-packages/{module}.py": code,
    }
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, text in texts.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


class RepositoryRegistry:
    """Model images in a registry that asks for a password. Large files have a layer of their own."""

    def __init__(self, lab: Lab, registry: RegistryServer) -> None:
        self._lab, self._registry, self._tags = lab, registry, count(1)

    def spec(self, files: Files, tag: str | None = None) -> Json:
        lab, address, name = self._lab, self._registry.address, f"team/models:{tag or f'v{next(self._tags)}'}"
        members = [(f"models/{path}", _bytes(content)) for path, content in sorted(files.items())]
        large = [member for member in members if len(member[1]) > 1 << 20]
        self._registry.push_image(name, *map(tar, large), tar(*(member for member in members if member not in large)))
        lab.apply_secret(lab.namespace, "plain", {"OCI_HTTP_REGISTRIES": address})
        login = {"metadata": {"name": "login"}, "type": "kubernetes.io/dockerconfigjson"}
        login |= {"apiVersion": "v1", "kind": "Secret", "stringData": {".dockerconfigjson": docker_config(address)}}
        lab.kubectl("apply", "--filename=-", input=yaml.safe_dump(login))
        return {
            "modelFormat": {"name": "triton"},
            "storageUri": f"oci://{address}/{name}",
            "secretName": "plain",
            "imagePullSecrets": [{"name": "login"}],
            "rollout": {"drainSeconds": 3, "minReadySeconds": 1},
        }


@contextmanager
def shelf(lab: Lab) -> Iterator[RepositoryRegistry]:
    with RegistryServer(lab.cluster.host_address) as registry:
        yield RepositoryRegistry(lab, registry)


def call(address: str, model: str, inputs: dict[str, np.ndarray], output: str) -> np.ndarray:
    with connect(address, "grpc", model) as infer:
        return infer(inputs).as_numpy(output)


def compilations(lab: Lab, nodes: list[str], revision: str) -> int:
    return sum(engine.origin == "Compiled" for node in nodes for engine in lab.engines(node, revision))


def _bytes(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else content
