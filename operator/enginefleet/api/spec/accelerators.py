"""GPU classes, and the selectors by which a model chooses among them."""

import re
from typing import Annotated

from pydantic import Field

from enginefleet.api.names import fingerprint, slug
from enginefleet.api.schema import Schema, ValidationRule

COMPUTE_CAPABILITY_PATTERN = r"^[0-9]{1,2}\.[0-9]$"
RESOURCE_NAME_PATTERN = r"^[a-z0-9.-]+/[A-Za-z0-9._+-]+$"
ComputeCapability = Annotated[str, Field(pattern=COMPUTE_CAPABILITY_PATTERN, max_length=4)]
ClassName = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$")]
_BRAND_WORDS = {"nvidia", "geforce", "tesla"}


def sm_of(compute_capability: str) -> int:
    return int(compute_capability.replace(".", ""))


def compute_capability_of(sm: int) -> str:
    return f"{sm // 10}.{sm % 10}"


def gpu_class_name(product: str, sm: int, architecture: str) -> str:
    """Returns a name such as `rtx-4090-sm89`. NVML's product name already includes any MIG or vGPU profile."""
    stem = _unbranded(product)
    if len(stem) > 48:
        stem = f"{stem[:39]}-{fingerprint(product, 8)}"
    suffix = "" if architecture == "x86_64" else f"-{slug(architecture)}"
    return f"{stem or 'gpu'}-sm{sm}{suffix}"


def _unbranded(product: str) -> str:
    return "-".join(word for word in slug(product).split("-") if word not in _BRAND_WORDS)


def _names_product(entry: str, product: str, *, is_brand_known: bool) -> bool:
    """Whether the words of an entry of `products` occur, in a row, in the product's name.

    Brand words are ignored, so `NVIDIA T4` names a `Tesla T4`. They count only in an entry without a model number,
    such as `GeForce RTX`, where they are what tells products apart.
    """
    words = slug if is_brand_known and not re.search("[0-9]", entry) else _unbranded
    return bool(words(entry)) and f"-{words(entry)}-" in f"-{words(product)}-"


class _GpuSelector(Schema):
    products: list[str] = []
    min_compute_capability: ComputeCapability | None = None
    """The lowest compute capability that matches, such as `"8.0"`."""
    max_compute_capability: ComputeCapability | None = None
    """The highest compute capability that matches."""

    rules = (
        ValidationRule(
            "must not be above maxComputeCapability",
            "!has(self.minComputeCapability) || !has(self.maxComputeCapability)"
            " || double(self.minComputeCapability) <= double(self.maxComputeCapability)",
            lambda selector: bool(selector.sm_range),
            field="minComputeCapability",
        ),
    )

    @property
    def sm_range(self) -> range:
        return range(sm_of(self.min_compute_capability or "0.0"), sm_of(self.max_compute_capability or "99.9") + 1)

    def _selects(self, product: str, sm: int, *, is_brand_known: bool) -> bool:
        named = (_names_product(entry, product, is_brand_known=is_brand_known) for entry in self.products)
        return sm in self.sm_range and (not self.products or any(named))


class ClassSelector(_GpuSelector):
    """Selects the GPU classes that meet every field that is set."""

    products: list[Annotated[str, Field(min_length=1, max_length=64)]] = Field([], max_length=32)
    """Whole words of the product name, such as `A100` or `RTX 4090`, as in `acceleratorSelector.products`. They are
    looked for in the name of the GPU class, which has no brand, so `GeForce` alone matches nothing."""
    classes: list[ClassName] = Field([], max_length=32)
    """Names of GPU classes, such as `t4-sm75`."""

    def matches(self, gpu_class: str) -> bool:
        """Whether the class is selected. Only its name is used, since an engine's key knows no more of a GPU."""
        if not (parts := re.fullmatch(r"(.+)-sm([0-9]+)(-.+)?", gpu_class)):
            return False
        is_listed = not self.classes or gpu_class in self.classes
        return is_listed and self._selects(parts[1], int(parts[2]), is_brand_known=False)


class GpuFilter(_GpuSelector):
    """Selects the GPUs that may serve a model."""

    products: list[str] = Field([], max_length=32)
    """The products to use, each as whole words of its name, such as `A100` or `RTX 4090`. Case is ignored, and so are
    `NVIDIA`, `GeForce` and `Tesla` beside a model number. By default, any product is used."""
    resource_name: str | None = Field(None, pattern=RESOURCE_NAME_PATTERN, max_length=253)
    """The extended resource that a pod requests, such as `nvidia.com/mig-1g.5gb`. The default is the chart's
    `serving.gpuResource`."""

    def admits(self, product: str, sm: int) -> bool:
        return self._selects(product, sm, is_brand_known=True)


class AcceleratorSelector(GpuFilter):
    preferred_classes: list[ClassName] = Field([], max_length=7)
    """The GPU classes to fill first, in order of preference. `kubectl get gpunodes -o wide` shows their names."""

    def gpu_filter(self, default_resource: str) -> GpuFilter:
        fields = {name: getattr(self, name) for name in GpuFilter.model_fields}
        return GpuFilter(**fields | {"resource_name": self.resource_name or default_resource})
