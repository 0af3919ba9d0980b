"""Imports labels and annotations. Some are KServe's settings, and KServe copies the others to its pods."""

import re

from enginefleet.api.schema import Json
from enginefleet.cli.kserve import advice
from enginefleet.cli.kserve.draft import ModelDraft
from enginefleet.cli.kserve.section import Section

_KSERVE = "serving.kserve.io/"
_RECORDS = ("kubectl.kubernetes.io/last-applied-configuration", "modelFormat")
_ADVICE = {
    r"autoscaling\.knative\.dev/.*|serving\.kserve\.io/(autoscalerClass|metrics|targetUtil.*)": advice.AUTOSCALER,
    r"serving\.kserve\.io/exp-dra-.*|serving\.kserve\.io/gpu-resource-types": advice.GPUS,
    r"storage\.kserve\.io/readonly": "a pod reads a copy of the model, and cannot write to the PVC",
    r"networking\.(kserve\.io|knative\.dev)/visibility": "service.type and access.from say who may call the model",
    r"prometheus\.(kserve\.)?io/.*|serving\.kserve\.io/enable-(prom|metric).*": "the chart has the pods scraped",
    r"security\.opendatahub\.io/enable-auth": "Kubernetes' tokens are not checked. Set access.tokenSecretName",
    r"[^/]*istio\.io/.*": "if the new pods need it, put it in podLabels or podAnnotations",
    r"argocd\.argoproj\.io/(tracking-id|instance)|meta\.helm\.sh/.*": "it tracks the old object",
    r"kubectl\.kubernetes\.io/.*": "it is about the old pods",
    r"[^/]*(kserve\.io|knative\.dev|kubeflow\.org)/.*": "only KServe or Knative reads it",
}


def import_metadata(draft: ModelDraft, given: Section, reaching_pods: tuple[str, ...]) -> Json:
    """Returns the model's metadata. `reaching_pods` has the prefixes of the keys that KServe copies to pods."""
    metadata: Json = {"name": draft.name} if draft.name else {}
    metadata |= {"namespace": namespace} if (namespace := given.take("namespace", str)) else {}
    for key, kept in _import_labels_and_annotations(draft, given).items():
        metadata |= {key: kept} if kept else {}
        draft.add(f"pod{key.title()}", {name: text for name, text in kept.items() if name.startswith(reaching_pods)})
    return metadata


def import_pod_metadata(draft: ModelDraft, owner: Section) -> None:
    for key, kept in _import_labels_and_annotations(draft, owner).items():
        draft.add(f"pod{key.title()}", kept)


def _import_labels_and_annotations(draft: ModelDraft, owner: Section) -> dict[str, Json]:
    labels, annotations = (dict(owner.take(key, dict) or {}) for key in ("labels", "annotations"))
    if secret := annotations.pop(f"{_KSERVE}storageSecretName", None):
        draft.spec["secretName"] = secret
    if accelerator := annotations.pop(f"{_KSERVE}gke-accelerator", None):
        draft.add("nodeSelector", {"cloud.google.com/gke-accelerator": accelerator})
    if str(annotations.pop(f"{_KSERVE}stop", "")).lower() == "true":
        draft.spec["replicas"] = 0
        draft.notes.append(f"the annotation {_KSERVE}stop: it became `replicas: 0`. Raise that to start the model")
    return {"labels": _importable(draft, "label", labels), "annotations": _importable(draft, "annotation", annotations)}


def _importable(draft: ModelDraft, kind: str, entries: Json) -> Json:
    """Returns the entries that are kept, and adds a note for each other one."""
    kept = {}
    for key in (key for key in entries if key not in _RECORDS):
        if why_not := next((sentence for keys, sentence in _ADVICE.items() if re.fullmatch(keys, key)), None):
            draft.notes.append(f"the {kind} {key}: {why_not}")
        else:
            kept[key] = entries[key]
    return kept
