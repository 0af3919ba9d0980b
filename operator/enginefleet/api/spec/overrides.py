"""`classOverrides`: the options that differ by GPU class."""

from typing import Annotated

from pydantic import Field

from enginefleet.api.schema import Schema, ValidationRule
from enginefleet.api.spec.accelerators import ClassSelector
from enginefleet.api.spec.build import MAX_PROFILES, EngineOptions, Precision, Profile, TritonOptions


class ClassOverride(Schema):
    selector: ClassSelector
    """The GPU classes that this entry applies to. A class must meet every field that is set."""
    precision: Precision | None = None
    """Overrides `build.precision`."""
    profiles: Annotated[list[Profile], Field(min_length=1, max_length=MAX_PROFILES)] | None = None
    """Overrides `build.profiles`. Each of the model's own profiles must lie within one of these, since a client cannot
    choose its pod."""
    instance_count: int | None = Field(None, ge=1, le=64)
    """Overrides `triton.instanceCount`."""

    rules = (
        ValidationRule(
            "must set precision, profiles or instanceCount",
            "has(self.precision) || has(self.profiles) || has(self.instanceCount)",
            lambda override: bool(override.precision or override.profiles or override.instance_count),
        ),
    )

    def engine_options(self, base: EngineOptions) -> EngineOptions:
        return base.replace(precision=self.precision or base.precision, profiles=self.profiles or base.profiles)

    def triton_options(self, base: TritonOptions) -> TritonOptions:
        return base.replace(instance_count=self.instance_count or base.instance_count)


ClassOverrides = Annotated[list[ClassOverride], Field(max_length=8)]


def override_for(overrides: ClassOverrides, gpu_class: str) -> ClassOverride | None:
    """Returns the first entry that selects the GPU class."""
    return next((override for override in overrides if override.selector.matches(gpu_class)), None)
