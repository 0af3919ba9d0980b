"""The advice to print for each field of KServe's CRDs that is not carried over."""

RUNTIME = "`runtime` names one of the chart's runtimes"
AUTOSCALER = "set `autoscaling`, with minReplicas, maxReplicas and a targetLatencyMs"
CANARY = "set canaryTrafficPercent with the model's next change"
ADAPTERS = "LoRA adapters are not served. Merge each into a checkpoint of its own"
ONE_NODE = "the model must fit the GPUs of one node, as many as build.llm.tensorParallelism"
ROUTER = "the model's own router balances the requests, behind a Service. Point your gateway at that Service"
GPUS = "the GPUs come from the device plugin, and acceleratorSelector chooses them"
_ROLLOUT = "`rollout` says how pods are replaced"
_NO_FILES = "a pod has only the files under storageUri"
_SECURITY = "the pods run unprivileged, as a user that the operator chooses"
_CONFIDENTIAL = "an encrypted model is not decrypted, so storageUri must hold it in plain form"
_ENSEMBLE = "make it a Python model of a Triton repository, and connect the two in an ensemble"
_FIXED_POD = "the operator writes the pods, and has no such setting"


def _each(names: str, advice: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), advice)


POD = {
    "containers": "a pod has only the model's server. Run other containers in a Deployment of their own",
    "initContainers": f"none is run, and {_NO_FILES}",
    "volumes": f"{_NO_FILES}, and its own /tmp and /dev/shm",
    "nodeName": "select the node by its label kubernetes.io/hostname, in nodeSelector",
    "priority": "set priorityClassName",
    "preemptionPolicy": "it follows from priorityClassName",
    "overhead": "it follows from runtimeClassName",
    "resources": "`resources` are those of the server's container, not of the whole pod",
    "resourceClaims": GPUS,
    "terminationGracePeriodSeconds": "rollout.drainSeconds says how long a stopping pod answers",
    "topologySpreadConstraints": "use affinity.podAntiAffinity",
    **_each("securityContext hostIPC hostNetwork hostPID hostUsers shareProcessNamespace", _SECURITY),
    **_each("dnsConfig dnsPolicy hostAliases", "the pods use the cluster's DNS"),
    **_each("hostname hostnameOverride setHostnameAsFQDN subdomain", "the pods are reached through their Service"),
    **_each("activeDeadlineSeconds automountServiceAccountToken enableServiceLinks ephemeralContainers", _FIXED_POD),
    **_each("os readinessGates restartPolicy schedulerName schedulingGates", _FIXED_POD),
}
CONTAINER = {
    "envFrom": "list each variable in `env`. If the download needs one, such as HF_TOKEN, set secretName",
    "ports": "the ports are fixed",
    "securityContext": _SECURITY,
    "lifecycle": "no hook is run. rollout.drainSeconds says how long a stopping pod answers",
    **_each("image imagePullPolicy", RUNTIME),
    **_each("volumeMounts volumeDevices", _NO_FILES),
    **_each("livenessProbe readinessProbe startupProbe", "the operator sets the probes"),
    **_each("resizePolicy restartPolicy restartPolicyRules stdin stdinOnce tty workingDir", _FIXED_POD),
    **_each("terminationMessagePath terminationMessagePolicy", _FIXED_POD),
}
RESOURCES = {"claims": GPUS}

SERVICE = {
    "transformer": _ENSEMBLE,
    "explainer": "nothing answers :explain. Run the explainer in a Deployment of its own",
    "canary": f"only spec.predictor is imported. For a canary, {CANARY}",
}
PREDICTOR = POD | {
    "name": "a model has one predictor, under its own name",
    "canaryTrafficPercent": CANARY,
    "deploymentStrategy": _ROLLOUT,
    "batcher": "Triton batches requests itself, by triton.dynamicBatching or config.pbtxt",
    "containerConcurrency": "the router queues what the pods cannot take",
    "timeout": "router.queueTimeoutSeconds limits the wait for a pod, and the client limits the rest",
    "logger": "requests and responses are sent to no logger",
    "storageContainerName": "the operator's own pod downloads the model, with the Secret in secretName",
    **_each("maxReplicas autoScaling scaleMetric scaleMetricType scaleTarget", AUTOSCALER),
}
MODEL = CONTAINER | {
    "protocolVersion": "KServe's v1 protocol is not served. Clients speak v2, or OpenAI's API to a language model",
    "confidential": _CONFIDENTIAL,
    **_each("runtime runtimeVersion", RUNTIME),
}
MODEL_FORMAT = {"version": RUNTIME}
STORAGE = {"schemaPath": "the interface is read from the model itself"}

LLM_SERVICE = {
    "worker": ONE_NODE,
    "prefill": "each pod does both prefill and decode",
    "router": ROUTER,
    "rolloutStrategy": _ROLLOUT,
    "kvCacheOffloading": "the KV cache stays on the GPU",
    "storageInitializer": "the operator always downloads storageUri",
    "tracing": "no traces are exported",
}
LLM_MODEL = {"lora": ADAPTERS, "confidential": _CONFIDENTIAL, "criticality": "requests have no priorities"}
PARALLELISM = {
    **_each("data dataLocal dataRPCPort", "raise `replicas` for more copies of the model"),
    **_each("expert pipeline", ONE_NODE),
}
SCALING = _each("maxReplicas keda wva", AUTOSCALER)
