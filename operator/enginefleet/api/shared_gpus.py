"""The use of a GPU that several pods share, as a GpuNode and a model's status show it."""

from pydantic import Field

from enginefleet.api.schema import Schema


class SharedGpuStatus(Schema):
    """One shared GPU."""

    node: str
    """The GPU's node."""
    uuid: str
    """The driver's ID for the GPU."""
    gpu_class: str
    """The GPU class."""
    memory_mib: int = Field(alias="memoryMiB")
    """The memory that pods can have."""
    reserved_mib: int = Field(alias="reservedMiB")
    """The memory that its pods need at their largest shapes."""
    load_percent: int
    """How much of the GPU's time its models' requests need, each in its busiest minute of the last ten."""
    models: list[str] = []
    """The models that have a pod on it. A GpuNode names all, as `namespace/name`, and a model's status only those of
    its own namespace."""
    other_models: int = 0
    """How many further models have a pod on it."""
