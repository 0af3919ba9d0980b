"""Builds the ResourceClaimTemplate through which a release's pods get their GPUs with DRA."""

import json
from collections.abc import Mapping, Sequence

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import Release
from enginefleet.api.names import fingerprint
from enginefleet.api.schema import Json
from enginefleet.controller.manifests.common import Desired, OnDrift, revision_metadata
from enginefleet.controller.settings import Settings
from enginefleet.kube.kinds import CLAIM_TEMPLATE

_ATTRIBUTES = 'device.attributes["gpu.nvidia.com"]'
_MAX_ALTERNATIVES = 8  # Kubernetes' limit for `firstAvailable`


def template_name(release: Release) -> str:
    """Releases that differ only in `sharing` have one revision, and need a template each."""
    suffix = f"-{fingerprint(release.sharing.to_json(), 5)}" if release.sharing else ""
    return release.revision.name + suffix


def claim_template(
    model: InferenceModel,
    release: Release,
    memory_mib: Mapping[str, int],
    preferred_gpus: Sequence[str],
    settings: Settings,
) -> Desired:
    """Builds the template. It is replaced under the same name when its arguments change, which restarts no pod.

    `memory_mib` is what a pod claims of each product, in the order of preference, or 0 to claim no amount.
    """
    limits = [f" && {_ATTRIBUTES}.uuid in {json.dumps(sorted({*preferred_gpus}))}", ""] if preferred_gpus else [""]
    by_amount = _by_amount(memory_mib, _MAX_ALTERNATIVES // len(limits), is_share=bool(release.sharing))
    alternatives = [
        {
            "deviceClassName": settings.serving.dra.device_class,
            "selectors": [{"cel": {"expression": f"{_ATTRIBUTES}.productName in {json.dumps(products)}{limit}"}}],
            "count": release.revision.gpus_per_pod,
        }
        | ({"capacity": {"requests": {"memory": f"{amount}Mi"}}} if amount else {})
        for limit in limits
        for amount, products in by_amount
    ]
    request: Json = {"exactly": alternatives[0]}
    if len(alternatives) > 1:
        request = {"firstAvailable": [{"name": f"choice-{rank}"} | each for rank, each in enumerate(alternatives)]}
    devices = {
        "requests": [{"name": "gpu"} | request],
        "constraints": [{"matchAttribute": "gpu.nvidia.com/productName"}],
    }
    metadata = revision_metadata(model, release) | {"name": template_name(release)}
    body = CLAIM_TEMPLATE.manifest(metadata, spec={"spec": {"devices": devices}})
    return Desired(CLAIM_TEMPLATE, body, OnDrift.REPLACE_IF_EDITED)


def _by_amount(memory_mib: Mapping[str, int], most: int, *, is_share: bool) -> list[tuple[int, list[str]]]:
    """Groups the products by their amount. The last group takes all that are left, at an amount that suits each."""
    amounts = list(dict.fromkeys(memory_mib.values()))
    groups = [*([amount] for amount in amounts[: most - 1]), amounts[most - 1 :]]
    return [
        (max(group) if is_share else min(group), sorted(name for name, mib in memory_mib.items() if mib in group))
        for group in groups
        if group
    ]
