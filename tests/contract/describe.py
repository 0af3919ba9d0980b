"""Prints, as JSON, every class, member and signature of whichever `tensorrt_bindings` is on the path."""

import inspect
import json

import tensorrt_bindings


def _members(owner: object, classes: dict) -> dict:
    members = {}
    for name in dir(owner):
        member = getattr(owner, name, None)
        if name.startswith("__") and name not in ("__init__", "__version__"):
            continue
        if inspect.isclass(member):
            members[name] = {"class": name}
            if name not in classes:
                classes[name] = {"bases": [base.__name__ for base in member.__mro__]}
                classes[name]["members"] = _members(member, classes)
        elif isinstance(member, property):
            members[name] = {"getter": member.fget.__doc__ or "", "writable": member.fset is not None}
        elif callable(member):
            members[name] = {"doc": member.__doc__ or ""}
        else:
            members[name] = {"instance": type(member).__name__}
    return members


if __name__ == "__main__":
    found: dict = {}
    found["module"] = {"bases": [], "members": _members(tensorrt_bindings, found)}
    print(json.dumps(found))
