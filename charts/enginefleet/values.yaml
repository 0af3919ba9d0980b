# No image is published: build and push the two in the Dockerfile, and name them here.

operator:
  # Required. The Dockerfile's `operator` target. It also runs the pods that fetch models.
  image: ""
  # One acts, and the others stand by.
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 160Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

# Each runtime gets one agent DaemonSet. A model names its runtime in `spec.runtime`.
runtimes:
  default:
    # NVIDIA's stock image, which the serving pods run.
    tritonImage: nvcr.io/nvidia/tritonserver:26.05-py3
    # The TensorRT in that image. The builder's build prints it, and the agent refuses to run another.
    tensorrtVersion: 10.16.1.11
    # Required. The Dockerfile's `builder` target, made from tritonImage.
    builderImage: ""
    # TensorRT plugin libraries in the builder image: [{path: /opt/plugins/libmine.so, sha256: ...}]
    plugins: []
    # Added to agent.nodeSelector, to keep this runtime's agent and its large image to some nodes.
    nodeSelector: {}
  # A runtime with a tensorrtLlmVersion serves language models, and no ONNX ones. See docs/llm.md.

imagePullSecrets: []

# Name no user in any pod but the agent's, where admission assigns one, as OpenShift's does.
assignedUserIds: false

agent:
  nodeSelector:
    nvidia.com/gpu.present: "true"
  affinity: {}
  tolerations:
    - operator: Exists
  priorityClassName: ""
  # Builds run inside this container. One that nears the memory limit is killed, and the agent lives on.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  # A build's own memory limit is this, plus eight times the model's files. docs/install.md has the whole rule.
  buildMemoryBaseMiB: 8192
  # How the agent sees the node's GPUs without taking one from the scheduler. presets/ has other ways.
  gpuAccess:
    runtimeClassName: nvidia
    privileged: true
    env:
      - {name: NVIDIA_VISIBLE_DEVICES, value: all}
      - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
    podAnnotations: {}
    volumes: []
    volumeMounts: []
  cache:
    hostPath: /var/lib/enginefleet
    # Sources and engines, for each runtime on each node.
    quotaMiB: 102400
    # Given to the cache, where SELinux would otherwise keep Triton pods from reading it.
    selinuxContext: ""
  # Reserve a free GPU from the scheduler while building. Needs a device plugin whose device IDs are UUIDs.
  reserveGpus: true
  kubeletDirectory: /var/lib/kubelet
  # How often the GPUs and the published engines are checked.
  checkIntervalSeconds: 30
  serviceAccountAnnotations: {}
  # On OpenShift, the name of the constraints that the agent may use.
  securityContextConstraints: ""

# An S3-compatible bucket that keeps engines when no node does.
engineStore:
  # Such as s3://bucket/engines. Empty turns the store off.
  uri: ""
  # A Secret of AWS_* variables in the chart's namespace. Without one, the agent's service account is used.
  secretName: ""

serving:
  gpuResource: nvidia.com/gpu
  # For Triton pods, where the device plugin needs a runtime class that is not the default.
  runtimeClassName: ""
  dra:
    # Claim GPUs through Dynamic Resource Allocation (Kubernetes 1.34) rather than from the device plugin.
    enabled: false
    deviceClass: gpu.nvidia.com
  # With false, an ONNX model's pods have a read-only /tmp and 64 MiB of /dev/shm, and the GPU Operator's driver
  # upgrade deletes them without its deleteEmptyDir setting.
  emptyDirs: true

# For GPUs that the device plugin shares through MPS. See docs/install.md.
mps:
  enabled: false
  # As the device plugin's own values have them.
  root: /run/nvidia/mps
  resourceName: nvidia.com/gpu

# The HAProxy pods in front of each model.
router:
  # Stock HAProxy. docs/traffic.md says what another image needs.
  image: haproxy:3.2.21
  # While the operator is down, the router finds new pods by their Service's full name.
  clusterDomain: cluster.local

# Who may call the models. Each has a NetworkPolicy that admits its own namespace. See docs/security.md.
access:
  # NetworkPolicy peers that may call every model, such as an ingress controller:
  # [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: gateway}}}]
  from: []
  # With false, no NetworkPolicy is made, and any pod may call any model unless policies of your own refuse it.
  networkPolicies: true

# Who may ask the operator for a build's log, which `enginefleet logs` does for a user with rights in one namespace.
# It answers only those who can read the model. Empty turns it off.
tenantLogs:
  groups: [system:authenticated]

# Pods that wake an autoscaled GPU pool when replicas cannot be placed.
placeholders:
  enabled: true

# The pods that fetch models. Tenants can read all of this, so keep credentials out of it.
source:
  env: []
  caBundle: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  # These win over a model's own. Such as a mesh's mark for a pod that it should leave alone.
  podLabels: {}
  podAnnotations: {}
  policy:
    # Empty allows all.
    schemes: []
    hosts: []
    allowLocalAddresses: false
    maxSizeGib: 200

# PodMonitors and alerts for the Prometheus operator. docs/alerts.md has a runbook for each alert.
monitoring:
  # true, false, or auto: where the cluster has the Prometheus operator's kinds.
  enabled: auto
  # On the PodMonitors and the PrometheusRule, for Prometheus's selectors. Such as {release: kube-prometheus-stack}.
  labels: {}
  scrapeInterval: 30s
  # NetworkPolicy peers that may read the metrics of the operator and of every model. Empty admits the chart's
  # namespace and those where Prometheus usually runs, such as `monitoring`. docs/security.md lists them.
  from: []
  # On every alert, for routing.
  alertLabels: {}
  # Where you serve docs/alerts.md. Each alert then links to its section.
  runbookUrl: ""
  alerts:
    EngineBuildFailed: {enabled: true, for: 2m, severity: warning}
    ModelLoadFailed: {enabled: true, for: 2m, severity: critical}
    EngineAccuracyLoss: {enabled: true, for: 1m, severity: warning}
    FailedEngineServing: {enabled: true, for: 1m, severity: critical}
    # Keep afterSeconds above the models' build.timeoutSeconds.
    EngineBuildStuck: {enabled: true, for: 1m, severity: warning, afterSeconds: 5400}
    GPUUnusable: {enabled: true, for: 5m, severity: warning}
    ModelReplicasMissing: {enabled: true, for: 15m, severity: warning}
    RolloutBlocked: {enabled: true, for: 15m, severity: warning}
    InterfaceChangeHeld: {enabled: true, for: 1m, severity: warning}
    ModelWaitingTooLong: {enabled: true, for: 5m, severity: warning}
    CanaryWithdrawn: {enabled: true, for: 1m, severity: warning}
    ServerRestarted: {enabled: true, for: 1m, severity: warning}
    ModelAnswersOnlyErrors: {enabled: true, for: 3m, severity: critical}
    RouterServerErrors: {enabled: true, for: 5m, severity: critical, abovePercent: 5}
    # Of the 99th percentile, which is known up to 60 s.
    RouterSlowAnswers: {enabled: true, for: 10m, severity: warning, aboveSeconds: 30}
    RouterRefusing: {enabled: true, for: 1m, severity: critical}
    RouterOverloaded: {enabled: true, for: 1m, severity: critical}
    OperatorSilent: {enabled: true, for: 5m, severity: critical}
    AgentSilent: {enabled: true, for: 15m, severity: warning}
  # A ConfigMap for Grafana's dashboard sidecar. It does not depend on `enabled` above.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
    annotations: {}
