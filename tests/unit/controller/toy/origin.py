"""The servers that models come from, and what a source pod makes of them."""

import hashlib
import json

from enginefleet.api.problem import Scope, Stage
from enginefleet.api.source.fetch import REQUEST_VARIABLE, FetchRequest, SourcePart
from enginefleet.api.termination import TerminationMessage
from enginefleet.diagnosis import Failure, Reason
from enginefleet.kube import kinds

USUAL_DIGEST = "d" * 64


def digest_of(content):
    return hashlib.sha256(content.encode()).hexdigest()


class Origin:
    """Holds files by URI. Any other URI has the files of USUAL_DIGEST."""

    def __init__(self, api):
        self.api = api
        self.seconds = {}
        """By URI, how long a download takes."""
        self.downloads = []
        """Each URI that a pod has read, or tried to."""
        self._files, self._fetched = {}, set()

    def put(self, uri, content, graph=None):
        """Returns the digest. With `graph`, that is the ONNX file, and `content` the weights beside it."""
        self._files[uri] = {"digest": digest_of(content), "sha256": graph and digest_of(graph)}
        return digest_of(content)

    def remove(self, uri):
        self._files[uri] = None

    def fetch_again(self, pod):
        """Runs the pod's init container again, as after its sandbox is lost."""
        self._fetched.discard(pod["metadata"]["uid"])
        self.api.change(kinds.POD, pod, {"status": self.status_of(pod)})

    def status_of(self, pod):
        """Returns the next status of a source pod that has started, or None if it stays as it is."""
        (text,) = (v["value"] for v in pod["spec"]["initContainers"][0]["env"] if v["name"] == REQUEST_VARIABLE)
        request = FetchRequest.model_validate_json(text)
        uris = {SourcePart.MODEL: request.uri, SourcePart.SAMPLES: request.samples_uri}
        seconds = sum(self.seconds.get(uris[part], 0) for part in request.parts)
        if pod["metadata"]["uid"] in self._fetched:
            return None
        if not self.api.has_passed(seconds, pod["metadata"]["creationTimestamp"]):
            return {"phase": "Pending"}
        self._fetched.add(pod["metadata"]["uid"])
        try:
            ended = {"exitCode": 0, "message": json.dumps(self._fetch(request))}
        except Failure as failure:
            words = TerminationMessage(
                stage=Stage.FETCH, scope=Scope.MODEL, reason=failure.reason, message=failure.message
            )
            ended = {"exitCode": 1, "reason": "Error", "message": words.line()}
        return {"initContainerStatuses": [{"name": "fetch", "state": {"terminated": ended}}]}

    def _fetch(self, request):
        result = {"digest": "", "sizeBytes": 0, "certificate": "c"}
        if SourcePart.MODEL in request.parts:
            found = self._read(request.uri)
            result |= found | {"sizeBytes": 9}
            _check(request.sha256, found["sha256"] or found["digest"], Reason.CHECKSUM_MISMATCH)
            _check(request.expected_digest, found["digest"], Reason.CHECKSUM_MISMATCH)
            _check(request.digest, found["digest"], Reason.SOURCE_CHANGED)
        if SourcePart.SAMPLES in request.parts and request.samples_uri:
            result["samples"] = {"digest": self._read(request.samples_uri)["digest"], "sizeBytes": 3}
            _check(request.samples_digest, result["samples"]["digest"], Reason.SOURCE_CHANGED)
        return result

    def _read(self, uri):
        self.downloads.append(uri)
        if not (found := self._files.get(uri, {"digest": USUAL_DIGEST, "sha256": None})):
            raise Failure(Reason.SOURCE_NOT_FOUND, f"{uri} answered 404")
        return found


def _check(expected, found, reason):
    if expected and expected.lower() != found:
        raise Failure(reason, f"the files have the digest {found}, not {expected}")
