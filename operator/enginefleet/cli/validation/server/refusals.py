"""Interprets the API server's refusals: whether one is about the object, and which field of the manifest it names."""

import re
from http import HTTPStatus

from enginefleet.api.schema import Json
from enginefleet.cli.validation.server.objects import DryRunObject
from enginefleet.kube.client import ApiError
from enginefleet.kube.quantity import amounts

_MISSING_RIGHT = re.compile(r'User ".*" cannot \w+ resource')
_NOT_READY = re.compile(r"failed calling webhook|because it is being terminated|status unknown for quota")
# A policy may answer with any status, and server-side apply answers 500 to a field of the wrong name or type.
_ABOUT_THE_OBJECT = re.compile(r"denied (the )?request|failed to (create typed patch object|convert new object)")
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
_SUBJECT = re.compile(r'^[\w.]+ "[^"]*" is (forbidden|invalid): ')
_SCHEMA_ERROR = re.compile(r"(?:^\s*|\): )\.((?:spec|metadata)\b.*?): (.*?)(?:, got &.*)?$", re.MULTILINE)
_QUOTA = re.compile(r"exceeded quota: .*, requested: (\S+), used: .*, limited: (\S+)")

_CONTAINER = r"spec\.(?:containers|initContainers)\[[^]]*\]"
_SAME_NAME = r"spec\.(?=nodeSelector|affinity|imagePullSecrets|(runtimeClass|priorityClass|serviceAccount)Name)"


def is_missing_right(error: ApiError) -> bool:
    return error.status == HTTPStatus.FORBIDDEN and bool(_MISSING_RIGHT.search(str(error)))


def is_refusal(error: ApiError) -> bool:
    """Whether the API server judged the object, and did not fail or turn the user away before that."""
    if error.status is None or is_missing_right(error) or _NOT_READY.search(str(error)):
        return False
    return error.status in _REFUSALS or bool(_ABOUT_THE_OBJECT.search(str(error)))


def explanation(error: ApiError) -> str:
    """Returns the server's message on one line, without the name of the object, which only the dry run has."""
    return _SUBJECT.sub("", " ".join(str(error).split()))


def would_fit_empty_quota(error: ApiError) -> bool:
    """Whether a quota refused the object only because of what is already in use."""
    if not (found := _QUOTA.search(str(error))):
        return False
    requested, hard = (amounts(dict(re.findall(r"([^,=]+)=([^,]+)", text))) for text in found.groups())
    return all(amount <= hard.get(name, 0) for name, amount in requested.items())


def faults_of(error: ApiError) -> list[tuple[str, str]]:
    """Returns each path in the refused object that the error names, with its message."""
    if unknown := re.findall(r'unknown field "([^"]+)"', str(error)):
        return [(path, "unknown to this cluster: are its CRDs of an earlier release?") for path in unknown]
    causes = [cause for cause in error.causes if cause.get("field") not in (None, "", "<nil>")]
    return [(cause["field"], cause.get("message", "")) for cause in causes] or _SCHEMA_ERROR.findall(str(error))


def spec_faults(error: ApiError, pod: DryRunObject, spec: Json) -> dict[str, str]:
    """Returns the first message for each field of the manifest that the refusal of a pod names."""
    faults: dict[str, str] = {}
    for path, message in faults_of(error):
        field = _spec_field(path, pod, spec)
        is_set = field and re.split(r"[.\[]", field)[0] in spec
        # The API server copies a limit to the missing request, and then refuses both.
        if is_set and f"spec.{field}".replace(".requests.", ".limits.", 1) not in faults:
            faults.setdefault(f"spec.{field}", message)
    return faults


def _spec_field(path: str, pod: DryRunObject, spec: Json) -> str | None:
    """Converts a path in a pod to the path in the model's spec that it comes from."""
    if variable := re.match(rf'{_CONTAINER}\.env\[(?:(\d+)|name="(.*?)")\](.*)', path):
        # The operator's own variables come first, and of two with one name the last counts.
        names = [entry["name"] for entry in pod.body["spec"]["containers"][0]["env"]]
        name = dict(enumerate(names)).get(int(variable[1])) if variable[1] else variable[2]
        indexes = {entry["name"]: index for index, entry in enumerate(spec.get("env", []))}
        return f"env[{indexes[name]}]{variable[3]}" if name in indexes else None
    if toleration := re.match(r"spec\.tolerations\[(\d+)\]", path):
        # The operator's own comes first. The rest of the path is dropped, since it says `operator` for a bad value.
        index = int(toleration[1]) - 1
        return f"tolerations[{index}]" if 0 <= index < len(spec.get("tolerations", [])) else None
    if resource := re.fullmatch(rf"{_CONTAINER}\.resources(\.\w+)?(?:\[(.*)\])?", path):
        if resource[2] and resource[2] == spec.get("acceleratorSelector", {}).get("resourceName"):
            return "acceleratorSelector.resourceName"
        return pod.resources_field + (resource[1] or "") + (f".{resource[2]}" if resource[2] else "")
    if metadata := re.fullmatch(r"metadata\.(labels|annotations)(?:\[(.*)\])?", path):
        return f"pod{metadata[1].title()}" + (f".{metadata[2]}" if metadata[2] else "")
    # The API server misnames two fields of a pod affinity term: as `[0].namespace`, and as `[0][0]`.
    path = re.sub(r"(?<=\])(\.namespace|\[\d+\])$", "", path)
    return path.removeprefix("spec.") if re.match(_SAME_NAME, path) else None


def missing_field(error: ApiError, pod: DryRunObject) -> str | None:
    """Returns the field that would give a pod what a policy or a quota says that it lacks, going by the message."""
    message = explanation(error).lower()
    if "image" in message or "exceeded quota" in message:
        return None
    words = {"labels?": "podLabels", "annotations?": "podAnnotations", "limits?|requests": pod.resources_field}
    return next((f"spec.{field}" for word, field in words.items() if re.search(rf"\b({word})\b", message)), None)
