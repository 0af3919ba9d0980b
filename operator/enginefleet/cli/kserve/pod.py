"""Imports a pod's placement, service account and resources."""

import json
import re

from enginefleet.api.names import DEFAULT_GPU_RESOURCE
from enginefleet.api.schema import Json
from enginefleet.cli.kserve import advice
from enginefleet.cli.kserve.draft import ModelDraft
from enginefleet.cli.kserve.section import Section

_UNCHANGED: dict[str, type[object]] = {
    **dict.fromkeys(("tolerations", "imagePullSecrets"), list),
    **dict.fromkeys(("runtimeClassName", "priorityClassName", "serviceAccountName"), str),
    "affinity": dict,
}
_NVIDIA_GPUS = r"nvidia\.com/(gpu(\.shared)?|mig-.*)"
_OTHER_ACCELERATORS = r"(amd|intel)\.com/gpu|(gpu\.intel\.com|habana\.ai)/.*|.*/(tpu|neuron.*|spyre.*)"


def import_placement(draft: ModelDraft, pod: Section) -> None:
    if account := pod.take("serviceAccount", str):  # Kubernetes' older name
        draft.spec["serviceAccountName"] = account
    draft.add("nodeSelector", pod.take("nodeSelector", dict))
    draft.spec |= {key: value for key, kind in _UNCHANGED.items() if (value := pod.take(key, kind))}
    if re.search(r"kserve\.io/|knative\.dev/|\"isvc\.", json.dumps(draft.spec.get("affinity"), default=str)):
        draft.notes.append(
            f"{pod.path}.affinity: it selects by KServe's labels, which the new pods lack. Use podLabels"
        )


def import_resources(draft: ModelDraft, container: Section) -> int:
    """Imports the container's resources except its GPUs, and returns the number of those."""
    resources = container.child("resources", advice.RESOURCES)
    sides: dict[str, Json] = {side: resources.take(side, dict) or {} for side in ("requests", "limits")}
    amounts = sides["requests"] | sides["limits"]
    gpus = [name for name in amounts if re.fullmatch(_NVIDIA_GPUS, name)]
    # The device plugin can give its GPUs other names.
    gpus = gpus or [name for name in amounts if name.startswith("nvidia.com/")][:1]
    foreign = [name for name in amounts if re.fullmatch(_OTHER_ACCELERATORS, name)]
    for side, given in sides.items():
        kept = {name: amount for name, amount in given.items() if name not in (*gpus, *foreign)}
        as_text = {name: str(amount) for name, amount in kept.items() if isinstance(amount, float)}
        draft.add("resources", {side: kept | as_text} if kept else None)
    asked = [name for name in gpus if str(amounts[name]) != "0"]
    draft.notes += [f"the resource {name}: a pod gets NVIDIA GPUs of one kind" for name in (*asked[1:], *foreign)]
    if not asked:
        draft.notes.append("its running without an NVIDIA GPU: each pod now gets one")
        return 0
    if asked[0] != DEFAULT_GPU_RESOURCE:
        draft.add("acceleratorSelector", {"resourceName": asked[0]})
    if not re.fullmatch("[0-9]{1,9}", count := str(amounts[asked[0]])):
        draft.notes.append(f"the resource {asked[0]}: {count} is no whole number")
        return 0
    return int(count)
