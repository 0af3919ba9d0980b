"""The simulated base images. Large layers come first, so that what changes often is cheap to rebuild."""

import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from e2e.cluster.image_builder import ensure_from
from e2e.cluster.shell import REPOSITORY, digest, in_parallel, run
from e2e.simulation import libraries, packages
from e2e.simulation.debian import compiler_image, debian_image
from e2e.simulation.libraries import for_images

TENSORRT_VERSION = "10.16.1.11"
NEXT_TENSORRT_VERSION = "11.1.0.106"
OLD_TENSORRT_VERSION = "10.4.0.26"  # the last for Volta, and before Blackwell
REISSUED_TENSORRT_VERSION = "10.14.1.48"
# As PyPI numbers them: with no build number up to 10.7, and one release only as it was reissued.
_OFFERED_BINDINGS = ("10.4.0", f"{REISSUED_TENSORRT_VERSION}.post1", TENSORRT_VERSION, NEXT_TENSORRT_VERSION)

_HERE = Path(__file__).parent
_CODE = ("__init__.py", "gpus.py", "pass_time.py", "plan.py", "inside")
_PLUGINS_CODE = ("__init__.py", "dra_devices.py", "gpus.py", "kubelet_plugins")
# The bindings put this on the path of the product's own environment, so it holds no common package.
_LIBRARY = "/opt/simulation"
_SITE = "/opt/python"
_NVINFER = "usr/lib/x86_64-linux-gnu"
_COMPAT = "/usr/local/cuda/compat"
_DALI = "/opt/tritonserver/backends/dali/wheel/dali"
_PRODUCT_SITE = "/opt/enginefleet/lib/python*/site-packages"
# All that the repository's Dockerfile adds to a builder, but the dependencies.
PRODUCT_FILES = (
    *(f"{_PRODUCT_SITE}/{name}" for name in ("tensorrt_*", "simulation.pth", "enginefleet*")),
    "/usr/local/bin/enginefleet",
)


def python_image(checkout: Path = REPOSITORY) -> str:
    """Stands in for python:slim. Its pip installs from a wheelhouse."""
    debian, wheels = in_parallel(debian_image, partial(packages.wheelhouse, checkout))
    return _with_wheelhouse("simulated-python", debian, wheels)


def triton_image(version: str = TENSORRT_VERSION, checkout: Path = REPOSITORY) -> str:
    """Stands in for NVIDIA's Triton image. Its pip, like the real one, can find bindings of other versions."""
    server, wheels, compiler = in_parallel(_server_image, partial(packages.wheelhouse, checkout), compiler_image)
    base = _with_wheelhouse("simulated-triton-wheels", server, wheels)

    def fill(context: Path) -> None:
        root = context / "root"
        copy_code(root / _LIBRARY.lstrip("/"))
        libraries.write_libnvinfer(root / _NVINFER, version, for_images)
        libraries.compile_library(for_images, "no_devices.c", root / "opt/tritonserver/lib/libcuda.so")
        libraries.compile_library(for_images, "no_tmp.c", root / "opt/tritonserver/lib/libno_tmp.so")
        libraries.write_forward_compatibility(root / _COMPAT.lstrip("/"), for_images)
        for offered in _OFFERED_BINDINGS:
            packages.write_bindings_wheel(root / "opt/wheelhouse", offered, _LIBRARY)
        for name, module in (("tensorrt", "backend"), ("onnxruntime", "onnx_runtime")):
            (backend := root / "opt/tritonserver/backends" / name).mkdir(parents=True)
            (backend / "model.py").write_text(f"from simulation.inside.{module} import TritonPythonModel\n")
        (root / "opt/tritonserver/bin").mkdir()
        shutil.copy(_HERE / "inside/tritonserver", root / "opt/tritonserver/bin")

    return _image(
        "simulated-triton",
        f"""FROM {base}
        COPY root /
        ENV TRT_VERSION={version} NVIDIA_VISIBLE_DEVICES=all PATH=/opt/tritonserver/bin:$PATH
        ENV _CUDA_COMPAT_PATH={_COMPAT} LD_LIBRARY_PATH={_COMPAT}/lib:/usr/local/nvidia/lib:/usr/local/nvidia/lib64
        WORKDIR /opt/tritonserver
        """,
        fill,
        compiler,
        *_OFFERED_BINDINGS,
        *sorted(libraries.SOURCES.iterdir()),
        *(_HERE / name for name in _CODE),
        packages.bindings_module(version),
    )


def builder_base(version: str, builder: str) -> str:
    """Another TensorRT's Triton image, made from a builder so that the Dockerfile finds its dependencies installed.

    Like NVIDIA's, it has DALI's own dependencies on its PYTHONPATH. Release 0.1.0 could not start over that.
    """

    def fill(context: Path) -> None:
        libraries.write_libnvinfer(context / "root" / _NVINFER, version, for_images)
        (dali := context / "root" / _DALI.lstrip("/")).mkdir(parents=True)
        (dali / "click.py").write_text("raise ImportError('a package of the image has hidden that of the product')\n")

    return _image(
        "simulated-builder-base",
        f"""FROM {builder}
        RUN rm -r {" ".join(PRODUCT_FILES)} /{_NVINFER}/libnvinfer*
        COPY root /
        ENV TRT_VERSION={version} PYTHONPATH={_DALI}
        """,
        fill,
    )


def plugins_image() -> str:
    """The device plugin and the DRA driver."""
    requirements = [packages.pinned(name) for name in ("grpcio", "protobuf", "typing-extensions")]
    protos = sorted((_HERE / "kubelet_plugins").glob("*.proto"))

    def fill(context: Path) -> None:
        site = context / "site"
        packages.install(site, requirements)
        copy_code(site, _PLUGINS_CODE)
        outputs = (f"--python_out={site}", f"--grpc_python_out={site}")
        run(sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={protos[0].parent}", *outputs, *protos)

    return _image(
        "simulated-kubelet-plugins",
        f"""FROM {debian_image()}
        COPY site {_SITE}
        RUN python3 -m compileall -q {_SITE}
        ENV PYTHONPATH={_SITE}
        ENTRYPOINT ["python3", "-m", "simulation.kubelet_plugins"]
        """,
        fill,
        *requirements,
        *(_HERE / name for name in _PLUGINS_CODE),
    )


def copy_code(site: Path, names: Sequence[str] = _CODE) -> None:
    """Copy the modules that run in containers, as the package `simulation`."""
    package = site / "simulation"
    package.mkdir(parents=True)
    for name in names:
        if (_HERE / name).is_dir():
            shutil.copytree(_HERE / name, package / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(_HERE / name, package)


def _server_image() -> str:
    """The real Triton server, the real TensorRT-RTX compiler, and ONNX Runtime to compute with."""
    triton = "nvidia-pytriton==0.7.0"
    # With numpy 2, this Triton's Python backend returns wrong tensors.
    site = ("numpy==1.26.4", packages.pinned("onnxruntime"))

    def fill(context: Path) -> None:
        root = context / "root"
        packages.install(root / _LIBRARY.lstrip("/"), packages.RTX)
        packages.install(root / _SITE.lstrip("/"), site)
        packages.install(root / "opt/pytriton", [triton])
        server = root / "opt/pytriton/pytriton/tritonserver"
        stub = server / "python_backend_stubs" / packages.IMAGE_PYTHON / "triton_python_backend_stub"
        stub.rename(server / "backends/python" / stub.name)
        shutil.rmtree(server / "python_backend_stubs")
        for unused in root.glob("opt/pytriton/nvidia_pytriton.libs/libpython3*"):
            unused.unlink()
        (root / "opt/tritonserver/backends").mkdir(parents=True)
        (root / "opt/tritonserver/backends/python").symlink_to(f"/{server.relative_to(root)}/backends/python")

    return _image(
        "triton-server",
        f"""FROM {debian_image()}
        COPY root /
        RUN site=$(python3 -c 'import site; print(site.getsitepackages()[0])') && mkdir -p $site \\
         && printf '{_SITE}\\n{_LIBRARY}\\n' >$site/simulation.pth \\
         && python3 -m compileall -q -x '/(tests|tools|transformers|quantization|distutils|f2py)/' {_SITE}
        """,
        fill,
        triton,
        *site,
        *packages.RTX,
    )


def _with_wheelhouse(name: str, base: str, wheels: Path) -> str:
    return _image(
        name,
        f"""FROM {base}
        COPY wheels /opt/wheelhouse
        ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/opt/wheelhouse
        """,
        lambda context: shutil.copytree(wheels, context / "wheels"),
        wheels.name,
    )


def _image(name: str, dockerfile: str, fill: Callable[[Path], object], *inputs: str | Path) -> str:
    return ensure_from(name, digest(dockerfile, *inputs), dockerfile, fill)
