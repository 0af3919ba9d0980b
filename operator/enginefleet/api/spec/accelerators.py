"""GPU classes, and how a model chooses among them."""

import re
from typing import Annotated

from pydantic import Field

from enginefleet.api.names import fingerprint, slug
from enginefleet.api.schema import Schema, ValidationRule

ComputeCapability = Annotated[str, Field(pattern=r"^[0-9]{1,2}\.[0-9]$", max_length=4)]
ClassName = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$")]
_BRAND_WORDS = {"nvidia", "geforce", "tesla"}


def sm_of(compute_capability: str) -> int:
    return int(compute_capability.replace(".", ""))


def compute_capability_of(sm: int) -> str:
    return f"{sm // 10}.{sm % 10}"


def gpu_class_name(product: str, sm: int, architecture: str) -> str:
    """Such as `rtx-4090-sm89`. NVML's product name already holds any MIG or vGPU profile."""
    stem = _unbranded(product)
    if len(stem) > 48:
        stem = f"{stem[:39]}-{fingerprint(product, 8)}"
    suffix = "" if architecture == "x86_64" else f"-{slug(architecture)}"
    return f"{stem or 'gpu'}-sm{sm}{suffix}"


def _unbranded(product: str) -> str:
    return "-".join(word for word in slug(product).split("-") if word not in _BRAND_WORDS)


_ORDERED = ValidationRule(
    "must not be above maxComputeCapability",
    "!has(self.minComputeCapability) || !has(self.maxComputeCapability)"
    " || double(self.minComputeCapability) <= double(self.maxComputeCapability)",
    lambda chosen: sm_of(chosen.min_compute_capability or "0.0") <= sm_of(chosen.max_compute_capability or "99.9"),
    field="minComputeCapability",
)


class ClassSelector(Schema):
    """A class must meet every field that is set."""

    classes: list[ClassName] = Field([], max_length=32)
    """Names of GPU classes, such as `t4-sm75`."""
    products: list[Annotated[str, Field(min_length=1, max_length=64)]] = Field([], max_length=32)
    """Whole words of the product as the class's name has it, such as `A100` or `RTX 4090`."""
    min_compute_capability: ComputeCapability | None = None
    """The oldest GPU that matches, such as `"8.0"`."""
    max_compute_capability: ComputeCapability | None = None
    """The newest GPU that matches."""

    rules = (_ORDERED,)

    def matches(self, gpu_class: str) -> bool:
        """By the name alone, which is all that an engine's key knows of a GPU."""
        if not (parts := re.fullmatch(r"(.+)-sm([0-9]+)(-.+)?", gpu_class)):
            return False
        oldest, newest = sm_of(self.min_compute_capability or "0.0"), sm_of(self.max_compute_capability or "99.9")
        named = not self.products or any(f"-{_unbranded(words)}-" in f"-{parts[1]}-" for words in self.products)
        return named and oldest <= int(parts[2]) <= newest and gpu_class in (self.classes or [gpu_class])


class GpuFilter(Schema):
    """Which GPUs may serve a model."""

    min_compute_capability: ComputeCapability | None = None
    """The oldest GPU to use, such as `"8.0"`."""
    max_compute_capability: ComputeCapability | None = None
    """The newest GPU to use."""
    products: list[str] = Field([], max_length=32)
    """Whole words of the product names to use, such as `A100` or `RTX 4090`. By default, any."""
    resource_name: str | None = Field(None, pattern=r"^[a-z0-9.-]+/[A-Za-z0-9._+-]+$", max_length=253)
    """The extended resource that a pod asks for, such as `nvidia.com/mig-1g.5gb`. By default, the chart's
    `serving.gpuResource`."""

    rules = (_ORDERED,)

    def admits(self, product: str, sm: int) -> bool:
        in_range = sm_of(self.min_compute_capability or "0.0") <= sm <= sm_of(self.max_compute_capability or "99.9")
        named = not self.products or any(f"-{slug(words)}-" in f"-{slug(product)}-" for words in self.products)
        return in_range and named


class AcceleratorSelector(GpuFilter):
    preferred_classes: list[ClassName] = Field([], max_length=7)
    """GPU classes to fill first, best first, named as `kubectl get gpunodes -o wide` shows them."""

    def gpu_filter(self, default_resource: str) -> GpuFilter:
        fields = {name: getattr(self, name) for name in GpuFilter.model_fields}
        return GpuFilter(**fields | {"resource_name": self.resource_name or default_resource})
