"""What a pod serves, and the two hashes that name it and its engines.

Changing either hash rebuilds every engine or restarts every pod in every cluster. Tests pin both.
"""

from enginefleet.api.accelerators import GpuFilter
from enginefleet.api.build import EngineOptions, TritonOptions, Validation
from enginefleet.api.llm import Checkpoint
from enginefleet.api.names import fingerprint, short_name
from enginefleet.api.runtime import Runtime
from enginefleet.api.schema import Metadata, Schema

_HASH_VERSION = 1


class Revision(Schema):
    name: str = ""
    runtime_name: str
    runtime: Runtime
    source_digest: str
    format: str = "onnx"
    checkpoint: Checkpoint | None = None
    engine: EngineOptions = EngineOptions()
    triton: TritonOptions = TritonOptions()
    validation: Validation = Validation()
    gpus: GpuFilter = GpuFilter()

    @property
    def gpus_per_pod(self) -> int:
        return self.engine.llm.tensor_parallelism

    def named_for(self, model: Metadata) -> "Revision":
        content = fingerprint([_HASH_VERSION, model.uid, self.replace(name="").without_defaults()])
        return self.replace(name=f"{short_name(model.name)}-{content}")

    def engine_key(self, namespace: str, gpu_class: str) -> str:
        inputs = {
            "namespace": namespace,
            "source": self.source_digest,
            "options": self.engine.without_defaults(),
            "plugins": [plugin.sha256 for plugin in self.runtime.plugins],
            "tensorrt": self.runtime.tensorrt_version,
            "tensorrt-llm": self.runtime.tensorrt_llm_version,
            "class": gpu_class,
        }
        return fingerprint([_HASH_VERSION, inputs], 32)

    def source_key(self, namespace: str) -> str:
        return fingerprint([_HASH_VERSION, namespace, self.source_digest], 32)
