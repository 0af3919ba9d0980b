"""The fields and types of a core object that the CRD lets through unread, and that a pod must then have right."""

from enginefleet.cli.validation.metadata import Faults, unknown_field

Shape = dict[str, "Shape"] | list["Shape"] | type
"""An object by its fields, a list by its one item, or a type. A `dict` or an `object` is not looked into."""

_WANTED = {str: "must be text: put it in quotes", int: "must be a whole number", bool: "must be true or false"}


def shape_faults(field: str, value: object, shape: Shape) -> Faults:
    if isinstance(shape, list):
        if not isinstance(value, list):
            yield field, "must be a list"
            return
        for index, item in enumerate(value):
            yield from shape_faults(f"{field}[{index}]", item, shape[0])
    elif isinstance(shape, dict):
        if not isinstance(value, dict):
            yield field, f"must be an object, with fields such as {next(iter(shape))}"
            return
        for key, item in value.items():
            if key in shape:
                yield from shape_faults(f"{field}.{key}", item, shape[key])
            else:
                yield f"{field}.{key}", unknown_field(key, shape)
    elif shape is not object and type(value) is not shape:
        yield field, _WANTED.get(shape, "must map names to text")
