"""A thin layer that makes a simulated Triton image into one of NVIDIA's TensorRT-LLM images, by their paths."""

import shutil
from pathlib import Path

from e2e.cluster.image_builder import ensure_from
from e2e.cluster.shell import cached, digest
from e2e.simulation import packages
from e2e.simulation.bases import PRODUCT_FILES, TENSORRT_VERSION

ENGINE_VERSION, LLM_API_VERSION = "1.2.1", "1.3.0"

_CODE = Path(__file__).with_name("inside_llm")
_EXAMPLES = "app/examples/models/core"
_SCRIPT = "#!/usr/bin/env python3\nfrom simulation.inside_llm.{} import main\nmain()\n"
_IN_BOTH = {
    "opt/python/transformers.py": "from simulation.inside_llm.tokenizer import AutoTokenizer\n",
    "opt/tritonserver/bin/mpirun": _SCRIPT.format("mpirun"),
    "opt/tritonserver/bin/trtllm-serve": _SCRIPT.format("serve"),
}
_PACKAGES = (
    *("tokenizers", "pyyaml", "jinja2", "markupsafe", "prometheus-client"),
    *("uvicorn", "click", "h11", "starlette", "anyio", "idna", "typing-extensions"),
)
_MODELS = {
    "app/all_models/inflight_batcher_llm/preprocessing/1": "preprocessing",
    "app/all_models/inflight_batcher_llm/postprocessing/1": "postprocessing",
    "app/all_models/multimodal/multimodal_encoders/1": "encoders",
    "opt/tritonserver/backends/tensorrtllm": "backend",
}
_TOOLS = {
    "opt/tritonserver/bin/trtllm-build": "build()",
    f"{_EXAMPLES}/multimodal/build_multimodal_engine.py": "build_encoder()",
    **{f"{_EXAMPLES}/{name}/convert_checkpoint.py": f"convert({name!r})" for name in ("llama", "qwen", "gpt")},
}


def tensorrt_version(version: str) -> str | None:
    return TENSORRT_VERSION if version == ENGINE_VERSION else None


def triton_image(version: str, base: str) -> str:
    return _layer("simulated-triton-llm", version, base, _files(version))


def builder_base(version: str, builder: str) -> str:
    """The same layer over the ONNX builder, less all that the Dockerfile added but the dependencies.

    The Dockerfile then finds those installed, which saves minutes. VILA's source is the administrator's addition.
    """
    files = _files(version) | {"opt/VILA/llava/__init__.py": ""}
    return _layer("simulated-builder-base-llm", version, builder, files, *PRODUCT_FILES)


def _files(version: str) -> dict[str, str]:
    models = {"app/all_models/llmapi/tensorrt_llm/1": "llmapi"}
    distributions, tools = {"tensorrt_llm": version}, {}
    if tensorrt := tensorrt_version(version):
        models, distributions, tools = models | _MODELS, distributions | {"tensorrt": tensorrt}, _TOOLS
    files = dict(_IN_BOTH)
    for directory, module in models.items():
        files[f"{directory}/model.py"] = f"from simulation.inside_llm.{module} import TritonPythonModel\n"
    for path, call in tools.items():
        files[path] = f"#!/usr/bin/env python3\nfrom simulation.inside_llm import tools\ntools.{call}\n"
    for name, number in distributions.items():
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {number}\n"
        files[f"opt/python/{name}-{number}.dist-info/METADATA"] = metadata
    return files


def _layer(name: str, version: str, base: str, files: dict[str, str], *removed: str) -> str:
    requirements = [packages.pinned(name).partition(" ")[0] for name in _PACKAGES]
    site = cached("llm-site", digest(*requirements), lambda directory: packages.install(directory, requirements))
    removed += ("/opt/tritonserver/backends/tensorrt",)
    removed += () if tensorrt_version(version) else ("/usr/lib/x86_64-linux-gnu/libnvinfer*",)
    dockerfile = f"""FROM {base}
        COPY root /
        RUN rm -r {" ".join(removed)} && python3 -m compileall -q -x '/(numpy|onnxruntime)/' /opt/python
        ENV CUDA_VERSION=13.1.0 TRT_VERSION={tensorrt_version(version) or ""}
        """

    def fill(context: Path) -> None:
        root = context / "root"
        shutil.copytree(site, root / "opt/python")
        code = root / "opt/simulation/simulation" / _CODE.name
        shutil.copytree(_CODE, code, ignore=shutil.ignore_patterns("__pycache__"))
        for path, text in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(text)
            (root / path).chmod(0o755)

    return ensure_from(name, digest(dockerfile, repr(files), *requirements, _CODE), dockerfile, fill)
