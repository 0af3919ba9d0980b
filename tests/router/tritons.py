"""The real Triton server as a pod of the stage, with its Python backend and the stand-in for ONNX Runtime's."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

from e2e.cluster.shell import REPOSITORY, cached, digest
from e2e.simulation import packages
from enginefleet.engine.triton.server import _kill

# With numpy 2, this Triton's Python backend returns wrong tensors.
_PACKAGES = ("nvidia-pytriton==0.7.0", "numpy==1.26.4", packages.pinned("onnxruntime"))
_SITE = f"lib/python{sysconfig.get_python_version()}/site-packages"
_SERVER = f"{_SITE}/pytriton/tritonserver"


def _installed() -> Path:
    """Installs Triton in a virtual environment, which the Python backend finds by the PATH."""

    def fill(root):
        venv.create(root, symlinks=True)
        packages.install(root / _SITE, _PACKAGES, for_images=False)
        stubs = root / _SERVER / "python_backend_stubs"
        shutil.copy(next((stubs / sysconfig.get_python_version()).iterdir()), root / _SERVER / "backends/python")
        shutil.rmtree(stubs)
        (backend := root / _SERVER / "backends/onnxruntime").mkdir()
        (backend / "model.py").symlink_to(REPOSITORY / "e2e/simulation/inside/onnx_runtime.py")

    return cached("triton", digest(sys.version, str(REPOSITORY), *_PACKAGES), fill)


class Triton:
    def __init__(self, repository, address, labels, flags):
        self.address, self.labels, self.is_ready = address, labels, False
        self.name, root = f"triton-{address}", _installed()
        command = [
            root / _SERVER / "bin/tritonserver",
            f"--model-repository={repository}",
            f"--backend-directory={root / _SERVER / 'backends'}",
            f"--http-address={address}",
            f"--grpc-address={address}",
            "--allow-metrics=false",
            "--exit-timeout-secs=0",
            "--log-info=false",
            *flags,
        ]
        environment = {
            "PATH": f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
            "OPENBLAS_NUM_THREADS": "1",
        }
        self._process = subprocess.Popen(command, env=os.environ | environment)

    def has_loaded(self):
        assert self._process.poll() is None
        connection = HTTPConnection(self.address, 8000, timeout=5)
        with suppress(OSError):
            connection.request("GET", "/v2/health/ready")
            self.is_ready = connection.getresponse().status == 200
        connection.close()
        return self.is_ready

    def exit_status(self):
        return self._process.wait(timeout=120)

    def terminate(self):
        self._process.terminate()
        return self.exit_status()

    def stop(self):
        self.is_ready = False
        if self._process.poll() is None:
            _kill(self._process.pid)
            self._process.wait()
