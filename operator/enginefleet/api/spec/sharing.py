"""The spec's `sharing`."""

from pydantic import Field

from enginefleet.api.schema import Schema


class Sharing(Schema):
    """Lets a model's pods ask for GPU memory, and run beside other models' pods."""

    enabled: bool = True
    """Whether the pods share GPUs. It needs the chart's `serving.sharing.mechanism`."""
    memory_mib: int | None = Field(None, alias="memoryMiB", ge=1, le=1 << 24)
    """The GPU memory to set aside for each pod, in place of what verification measured on its GPU class."""
