"""Checks which pods of the toy cluster may be behind a model's Service."""

from enginefleet.api.names import MODEL_UID_LABEL, RELEASE_LABEL
from enginefleet.kube import kinds
from tests.unit.controller.toy.kubernetes import is_live
from tests.unit.controller.toy.origin import USUAL_DIGEST


class RightWeights:
    def __init__(self, cluster):
        self.cluster, self.digests = cluster, {}
        """The digest of the weights at each URI."""
        self._named, self._admitted, self._canaries = {}, set(), set()

    def wrong_pods(self, name, namespace):
        """Returns the pods with weights that the spec does not name, and that are not the last good ones.

        A pod that served before the spec changed may go on until it is replaced, unless it was a canary's.
        """
        model, history = self.cluster.api.get(kinds.INFERENCE_MODEL, namespace, name), self.cluster.status(name).history
        uid, is_suspended = model["metadata"]["uid"], model["spec"].get("suspend")
        if not is_suspended:
            self._named[uid] = self.digests.get(model["spec"]["storageUri"], USUAL_DIGEST)
        # Until some release is good, the one that serves is all there is to keep.
        kept = [history.last_good or history.last_good_before or history.deployed, history.outgoing]
        right = {self._named.get(uid), *(release.revision.source_digest for release in kept if release)}
        if history.deployed and history.deployed.revision.source_digest == self._named.get(uid):
            parts = {part.id for part in history.deployed.parts}
            self._canaries = self._canaries - parts if history.canary_percent is None else self._canaries | parts

        wrong = []
        for pod in self.cluster.behind_service(name, namespace):
            labels, pod_uid = pod["metadata"]["labels"], pod["metadata"]["uid"]
            is_being_replaced = (history.roll or not is_live(pod)) and labels[RELEASE_LABEL] not in self._canaries
            if labels[MODEL_UID_LABEL] == uid and self.cluster.weights_of(pod) in right:
                self._admitted.add(pod_uid)
            elif not (labels[MODEL_UID_LABEL] == uid and pod_uid in self._admitted and is_being_replaced):
                wrong.append(pod["metadata"]["name"])
        return wrong
