"""The toy agents' calibrations and searches. A search runs only on an idle GPU, and makes a trial every second."""

from enginefleet.api.revision import Revision
from enginefleet.api.spec.build import QUANTIZED

CALIBRATION_SECONDS, SEARCH_SECONDS = 5, 10
ORDINARY = {"maxBatchSize": 8, "instanceCount": 1, "maxQueueDelayMicroseconds": 0}


def winner(precision=None, batch=32, instances=2):
    profiles = [{"x": {"min": [1, 4], "opt": [batch, 4], "max": [batch, 4]}}]
    setting = ORDINARY | {"maxBatchSize": batch, "instanceCount": instances, "profiles": profiles}
    return {"winner": setting | ({"precision": precision} if precision else {}), "message": "It is twice as fast"}


class Tuning:
    def __init__(self, api):
        self.api, self.results, self.problems, self.recipe = api, {}, {}, {"ranges": [1.5]}
        """By GPU class, what a search finds and how its tuned engine fails. By default, the ordinary setting wins."""
        self.calibrated, self.trials = [], []
        """The node of each calibration that was started, and the node and class of each trial."""
        self.has_curves = False
        self._calibrating_since, self._last_trial = {}, {}

    def reports(self, node, runtime, report, spec, is_idle):
        jobs = [job for job in spec["revisions"] if job["revision"]["runtimeName"] == runtime]
        return {
            "calibrations": [self._calibrate(node, job, report) for job in jobs if job.get("calibrate")],
            "searches": [self._search(node, job, o, report, is_idle) for job in jobs for o in job.get("searches", [])],
        }

    def lacks_recipe(self, job, gpu_class):
        if not job["revision"].get("samplesDigest"):
            return False
        precision = Revision.model_validate(job["revision"]).for_class(gpu_class).engine.precision
        return precision in QUANTIZED and precision not in job.get("calibration", {}).get("recipes", {})

    def problem_of(self, job, gpu_class):
        precision = job["revision"].get("engine", {}).get("precision")
        refusal = job.get("calibration", {}).get("recipes", {}).get(precision, {}).get("problem")
        return refusal or (self.problems.get(gpu_class) if gpu_class in job["revision"].get("tuned", {}) else None)

    def speed_of(self, job, gpu_class):
        """One request takes as long with any setting, and a pod's most requests a second grow with its batch."""
        if not self.has_curves:
            return None
        batch = job["revision"].get("tuned", {}).get(gpu_class, ORDINARY)["maxBatchSize"]
        curve = [{"inFlight": rows, "latencyMs": 10, "requestsPerSecond": 100 * rows} for rows in (1, batch)]
        return {"requestsPerSecond": 100, "basis": "Steady", "curve": curve, "batched": True}

    def _calibrate(self, node, job, report):
        revision, order = Revision.model_validate(job["revision"]), job["calibrate"]
        if not revision.source_digests(job["namespace"]).keys() <= set(report["sources"]):
            return {"id": order, "message": "the model is being fetched"}
        if not any(found.get("isRunning") or "calibration" in found for found in report.get("calibrations", [])):
            self._calibrating_since[node] = self.api.stamp()
            self.calibrated.append(node)
        if not self.api.has_passed(CALIBRATION_SECONDS, self._calibrating_since[node]):
            return {"id": order, "isRunning": True}
        recipes = dict.fromkeys(revision.quantized_precisions, self.recipe)
        return {"id": order, "calibration": {"key": revision.calibration_key, "recipes": recipes}}

    def _search(self, node, job, order, report, is_idle):
        assert job.get("calibration") or not order["limits"].get("precision")
        known = (found for found in report.get("searches", []) if found["id"] == order["id"])
        before, key = next(known, {"progress": order.get("earlier", {})}), (node, order["id"])
        trials = before["progress"].get("trials", [])
        if "result" in before:
            return before
        if not is_idle:
            return {"id": order["id"], "message": "it waits for an idle GPU", "progress": before["progress"]}
        if not before.get("isRunning"):
            self._last_trial[key] = self.api.stamp()
        if self.api.has_passed(1, self._last_trial[key]):
            self._last_trial[key], trials = self.api.stamp(), [*trials, {"setting": ORDINARY}]
            self.trials.append((node, order["gpuClass"]))
            self.api.has_passed(1, self._last_trial[key])
        found = {"id": order["id"], "progress": {"trials": trials, "seconds": len(trials)}}
        if len(trials) < SEARCH_SECONDS:
            return found | {"isRunning": True}
        return found | {"result": self.results.get(order["gpuClass"], {"message": "Nothing is faster"})}
