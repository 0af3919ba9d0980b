# No image is published. Build and push the two in the Dockerfile, and name them here.
# `make generate` turns the comment above each value into docs/reference/chart-values.md.

# The operator's Deployment.
operator:
  # Required. The image of the Dockerfile's `operator` target. Source, holder and placeholder pods run it too.
  image: ""
  # The number of operator pods. One is the leader, and the others stand by.
  replicas: 2
  # The CPU and memory of each operator pod.
  resources:
    requests: {cpu: 50m, memory: 160Mi}
    limits: {memory: 512Mi}
  # The labels that a node needs to run the operator.
  nodeSelector: {}
  # The operator pods' tolerations.
  tolerations: []
  # The operator pods' priority class.
  priorityClassName: ""

# The Triton images that models can choose from, by name. A model names one in `spec.runtime`, and otherwise gets
# `default`. Each runtime has the values of `default`, and gets its own agent DaemonSet. One with a `tensorrtLlmVersion`
# serves language models.
runtimes:
  default:
    # NVIDIA's stock Triton image, which the serving pods run.
    tritonImage: nvcr.io/nvidia/tritonserver:26.05-py3
    # The TensorRT version in `tritonImage`. Building the builder image prints it, and the agent refuses any other.
    # Required unless `tensorrtLlmVersion` is set.
    tensorrtVersion: 10.16.1.11
    # Required. The image of the Dockerfile's `builder` target, built from `tritonImage`. The agent runs it.
    builderImage: ""
    # TensorRT plugin libraries in the builder image, such as `[{path: /opt/plugins/libmine.so, sha256: ...}]`.
    plugins: []
    # Labels added to `agent.nodeSelector`, to keep this runtime's agent and its large image to some nodes.
    nodeSelector: {}

# Pull Secrets for the pods in the chart's namespace, such as `[{name: registry}]`. A model's pods use
# `spec.imagePullSecrets`.
imagePullSecrets: []

# Whether admission assigns each pod's user ID, as on OpenShift. If so, only the agent's pods name a user.
assignedUserIds: false

# The price of one GPU for an hour, by GPU class, such as `{l4-sm89: 0.8}`. A node's label `enginefleet.dev/gpu-price`
# overrides it. A class that is left out costs as much as the dearest, and with no prices every GPU costs the same.
gpuPrices: {}

# The agent DaemonSets, which build, verify and cache engines on each GPU node.
agent:
  # The labels that a node needs to run an agent. Models are served only on such nodes.
  nodeSelector:
    nvidia.com/gpu.present: "true"
  # The agent pods' affinity.
  affinity: {}
  # The agent pods' tolerations. By default, every taint is tolerated.
  tolerations:
    - operator: Exists
  # The agent pods' priority class.
  priorityClassName: ""
  # The CPU and memory of the agent's container, in which builds run too. A build that nears the memory limit is killed,
  # and the agent keeps running.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  # The base of a build's own memory limit, to which eight times the size of the model's files is added. docs/install.md
  # has the whole rule.
  buildMemoryBaseMiB: 8192
  # How the agent sees the node's GPUs without requesting one from the scheduler. The files in presets/ set this for
  # other platforms.
  gpuAccess:
    # The agent pods' RuntimeClass. Leave it empty where none is needed to get the GPUs.
    runtimeClassName: nvidia
    # Whether the agent's container is privileged.
    privileged: true
    # Environment variables of the agent's container.
    env:
      - {name: NVIDIA_VISIBLE_DEVICES, value: all}
      - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
    # Annotations of the agent pods, such as a request for CDI devices.
    podAnnotations: {}
    # Extra volumes of the agent pods, such as the host's driver libraries.
    volumes: []
    # Where the agent's container mounts those volumes.
    volumeMounts: []
  cache:
    # The directory on each node that holds model files and engines.
    hostPath: /var/lib/enginefleet
    # The disk space for model files and engines, for each runtime on each node.
    quotaMiB: 102400
    # The SELinux context to give the cache, where Triton pods could otherwise not read it.
    selinuxContext: ""
  # Whether the agent asks the kubelet which pod has which GPU, and has a holder pod keep a free GPU from the scheduler
  # during a build. This needs a device plugin whose device IDs are UUIDs, or DRA, with which there is no holder pod.
  reserveGpus: true
  # The kubelet's root directory, where the agent finds the pod-resources socket.
  kubeletDirectory: /var/lib/kubelet
  # How often the agent checks the GPUs and the published engines.
  checkIntervalSeconds: 30
  # Annotations of the agent's service account, such as a cloud role for the engine store.
  serviceAccountAnnotations: {}
  # On OpenShift, the name of the SecurityContextConstraints that the agent may use.
  securityContextConstraints: ""

# An S3-compatible bucket that keeps engines even when no node has them.
engineStore:
  # The bucket and prefix, such as `s3://bucket/engines`. Empty turns the store off.
  uri: ""
  # A Secret of `AWS_*` variables in the chart's namespace. Without one, the agent's service account is used.
  secretName: ""

# The Triton pods of every model.
serving:
  # The extended resource that a pod requests, unless its model sets `acceleratorSelector.resourceName`.
  gpuResource: nvidia.com/gpu
  # The pods' RuntimeClass, where the device plugin needs one that is not the default. A model's `runtimeClassName`
  # overrides it.
  runtimeClassName: ""
  dra:
    # Whether pods get GPUs through Dynamic Resource Allocation (Kubernetes 1.34) rather than from the device plugin.
    enabled: false
    # The DeviceClass that the pods' ResourceClaims ask for.
    deviceClass: gpu.nvidia.com
  sharing:
    # How the cluster shares a GPU among the pods of models with `sharing`: `none`, `time-slicing`, or `dra`, which
    # needs `serving.dra.enabled`. See docs/sharing.md.
    mechanism: none
    # With `time-slicing`, the extended resource that stands for one slice. A model's
    # `acceleratorSelector.resourceName` overrides it.
    gpuResource: nvidia.com/gpu.shared
  # Whether the pods of ONNX models get emptyDir volumes at `/tmp` and `/dev/shm`. Without them, `/tmp` is read-only,
  # `/dev/shm` has 64 MiB, and the GPU Operator's driver upgrade can delete the pods without its `deleteEmptyDir`
  # setting.
  emptyDirs: true

# Settings for GPUs that the device plugin shares through MPS. See docs/install.md.
mps:
  # Whether the GPUs are shared through MPS. Builds then use the node's MPS server.
  enabled: false
  # The MPS directory on each node, as in the device plugin's own values.
  root: /run/nvidia/mps
  # The resource that is shared, as in the device plugin's own values.
  resourceName: nvidia.com/gpu

# The HAProxy pods in front of each model.
router:
  # A stock HAProxy image. docs/traffic.md says what another image needs.
  image: haproxy:3.2.21
  # The cluster's DNS domain. While the operator is down, a router finds new pods by their Service's full name.
  clusterDomain: cluster.local

# Who may call the models. Each model gets a NetworkPolicy that admits its own namespace. See docs/security.md.
access:
  # NetworkPolicy peers that may call every model, such as an ingress controller: `[{namespaceSelector: {matchLabels:
  # {kubernetes.io/metadata.name: gateway}}}]`.
  from: []
  # Whether models get NetworkPolicies. Without them, any pod may call any model, unless your own policies refuse it.
  # The Triton pods of a model with tokens or TLS get one even so, which keeps callers from going round its routers.
  networkPolicies: true

# Build logs for users with rights in only one namespace. `enginefleet logs` asks the operator for them, and the
# operator answers only those who can read the model.
tenantLogs:
  # The groups that may ask the operator for a build's log. Empty turns this off.
  groups: [system:authenticated]

# Idle pods of low priority that make an autoscaler add GPU nodes.
placeholders:
  # Whether placeholder pods are created when a model's replicas cannot be placed.
  enabled: true

# The source pods, which fetch models. Tenants can read all of these values, so keep credentials out of them.
source:
  # Environment variables of the container that downloads, such as `HTTPS_PROXY`.
  env: []
  # Extra certificate authorities to trust, in PEM.
  caBundle: ""
  # The CPU and memory of a source pod, unless its model sets `sourceResources`.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  # Extra labels of the source pods, such as one that keeps a service mesh away. They override a model's `podLabels`.
  podLabels: {}
  # Extra annotations of the source pods. They override a model's `podAnnotations`.
  podAnnotations: {}
  policy:
    # The URI schemes that models may use. Empty allows all.
    schemes: []
    # Glob patterns for the hosts that may be contacted, after redirects too. Empty allows all.
    hosts: []
    # Whether models may be fetched from loopback and link-local addresses.
    allowLocalAddresses: false
    # The largest download for one model.
    maxSizeGib: 200

# PodMonitors and alerts for the Prometheus operator, and a Grafana dashboard. docs/alerts.md has a runbook for each
# alert.
monitoring:
  # Whether the PodMonitors and the PrometheusRule are installed. With `auto`, they are if the cluster has those kinds.
  enabled: auto
  # Labels of the PodMonitors and the PrometheusRule, for Prometheus's selectors, such as `{release:
  # kube-prometheus-stack}`.
  labels: {}
  # How often Prometheus scrapes the pods.
  scrapeInterval: 30s
  # NetworkPolicy peers that may read the metrics of the operator and of every model. Empty admits the chart's namespace
  # and those where Prometheus usually runs, such as `monitoring`. docs/security.md lists them.
  from: []
  # Labels added to every alert, for routing.
  alertLabels: {}
  # The URL at which you serve docs/alerts.md. Each alert then links to its section.
  runbookUrl: ""
  # The settings of each alert: whether it is `enabled`, `for` how long its condition must hold, and its `severity`
  # label.
  alerts:
    EngineBuildFailed: {enabled: true, for: 2m, severity: warning}
    ModelLoadFailed: {enabled: true, for: 2m, severity: critical}
    EngineAccuracyLoss: {enabled: true, for: 1m, severity: warning}
    FailedEngineServing: {enabled: true, for: 1m, severity: critical}
    # Keep `afterSeconds` above the models' `build.timeoutSeconds`.
    EngineBuildStuck: {enabled: true, for: 1m, severity: warning, afterSeconds: 5400}
    GPUUnusable: {enabled: true, for: 5m, severity: warning}
    ModelReplicasMissing: {enabled: true, for: 15m, severity: warning}
    LatencyTargetUnreachable: {enabled: true, for: 5m, severity: warning}
    RolloutBlocked: {enabled: true, for: 15m, severity: warning}
    InterfaceChangeHeld: {enabled: true, for: 1m, severity: warning}
    ModelWaitingTooLong: {enabled: true, for: 5m, severity: warning}
    CanaryWithdrawn: {enabled: true, for: 1m, severity: warning}
    ModelAccessBroken: {enabled: true, for: 2m, severity: critical}
    ServerRestarted: {enabled: true, for: 1m, severity: warning}
    TuningFailed: {enabled: true, for: 5m, severity: info}
    ModelAnswersOnlyErrors: {enabled: true, for: 3m, severity: critical}
    # `abovePercent` is the share of requests that may fail.
    RouterServerErrors: {enabled: true, for: 5m, severity: critical, abovePercent: 5}
    # `aboveSeconds` is compared with the 99th percentile, which is known up to 60 s.
    RouterSlowAnswers: {enabled: true, for: 10m, severity: warning, aboveSeconds: 30}
    RouterRefusing: {enabled: true, for: 1m, severity: critical}
    RouterOverloaded: {enabled: true, for: 1m, severity: critical}
    OperatorSilent: {enabled: true, for: 5m, severity: critical}
    AgentSilent: {enabled: true, for: 15m, severity: warning}
  dashboard:
    # Whether a ConfigMap is installed for Grafana's dashboard sidecar. This does not depend on `monitoring.enabled`.
    enabled: false
    # The ConfigMap's labels, by which the sidecar finds it.
    labels:
      grafana_dashboard: "1"
    # The ConfigMap's annotations, such as one that names a Grafana folder.
    annotations: {}
