# The alerts from which templates/monitoring.yaml builds its PrometheusRule. Helm expands `expr`, and Prometheus expands
# the texts. Each `summary` is also shown in docs/reference/chart-values.md.

# This query has a result while a leader's queues are moving. The leader updates the timestamp several times a second.
working: enginefleet_leader == 1 and time() - enginefleet_last_reconcile_timestamp_seconds < 120

# `by` lists the labels that an alert keeps. It never names the operator's pod, which changes at a failover.
rules:
  - alert: EngineBuildFailed
    by: [namespace, model, gpu_class, stage, reason]
    expr: >-
      enginefleet_model_failure{stage=~"Fetch|Check|Build|Verify",
      reason!~"AccuracyLoss|ServingFailedEngine|InterfaceChanged|Canary.*"}
    summary: No engine could be made for a model.
    description: >-
      {{ $labels.namespace }}/{{ $labels.model }} failed at stage {{ $labels.stage }}
      {{- with $labels.gpu_class }} on {{ . }}{{ end }}: {{ $labels.reason }}.
      Run `enginefleet explain {{ $labels.model }} -n {{ $labels.namespace }}`.

  - alert: ModelLoadFailed
    by: [namespace, model, gpu_class, reason]
    expr: enginefleet_model_failure{stage="Load", reason!="CanaryFailed"}
    summary: Triton pods of a model cannot start.
    description: >-
      {{ $labels.namespace }}/{{ $labels.model }} does not load
      {{- with $labels.gpu_class }} on {{ . }}{{ end }}: {{ $labels.reason }}.
      Run `enginefleet explain {{ $labels.model }} -n {{ $labels.namespace }}`.

  - alert: EngineAccuracyLoss
    by: [namespace, model, gpu_class, reason]
    expr: enginefleet_model_failure{reason="AccuracyLoss"}
    summary: An engine's answers differ from the original model's, so it does not serve.
    description: >-
      {{ $labels.namespace }}/{{ $labels.model }} is outside its tolerance
      {{- with $labels.gpu_class }} on {{ . }}{{ end }}.
      Run `enginefleet explain {{ $labels.model }} -n {{ $labels.namespace }}`.

  - alert: FailedEngineServing
    by: [namespace, model, gpu_class, reason]
    expr: enginefleet_model_failure{reason="ServingFailedEngine"}
    summary: Pods serve an engine from before an upgrade, whose rebuild fails the accuracy check.
    description: >-
      Clients of {{ $labels.namespace }}/{{ $labels.model }} may be getting wrong answers
      {{- with $labels.gpu_class }} on {{ . }}{{ end }}.
      Run `enginefleet explain {{ $labels.model }} -n {{ $labels.namespace }}`.

  - alert: EngineBuildStuck
    by: [namespace, model, gpu_class, reason]
    expr: >-
      time() - enginefleet_engine_pending_since_timestamp_seconds
      > {{ int .Values.monitoring.alerts.EngineBuildStuck.afterSeconds }}
    summary: An engine has been awaited for too long.
    description: >-
      {{ $labels.namespace }}/{{ $labels.model }} still waits for its engine on {{ $labels.gpu_class }}:
      {{ $labels.reason }}. Run `enginefleet status {{ $labels.model }} -n {{ $labels.namespace }}`.

  - alert: GPUUnusable
    by: [node, runtime, reason]
    expr: enginefleet_gpu_unusable > 0
    summary: A GPU, or its whole node, fails the agent's checks.
    description: >-
      Runtime {{ $labels.runtime }} cannot use a GPU of {{ $labels.node }}: {{ $labels.reason }}.
      Run `kubectl describe gpunode {{ $labels.node }}`.

  - alert: ModelReplicasMissing
    by: [namespace, model, reason]
    expr: enginefleet_model_replicas_missing{reason!="Suspended"} > 0
    summary: Fewer Triton pods answer than a model asks for.
    description: >-
      {{ $labels.namespace }}/{{ $labels.model }} lacks replicas: {{ $labels.reason }}.
      Run `enginefleet explain {{ $labels.model }} -n {{ $labels.namespace }}`.

  - alert: LatencyTargetUnreachable
    by: [namespace, model, reason]
    expr: enginefleet_model_failure{stage="Scale"}
    summary: Autoscaling cannot hold a model's latency target.
    description: >-
      {{ $labels.namespace }}/{{ $labels.model }} cannot meet its latency target: {{ $labels.reason }}.
      Run `enginefleet explain {{ $labels.model }} -n {{ $labels.namespace }}`.

  - alert: RolloutBlocked
    by: [namespace, model, reason]
    expr: enginefleet_model_rollout_blocked
    summary: A model's old pods serve, and its change cannot roll out.
    description: >-
      {{ $labels.namespace }}/{{ $labels.model }} cannot roll out: {{ $labels.reason }}.
      Run `enginefleet explain {{ $labels.model }} -n {{ $labels.namespace }}`.

  - alert: InterfaceChangeHeld
    by: [namespace, model, reason]
    expr: enginefleet_model_failure{reason="InterfaceChanged"}
    summary: A change would break a model's clients, and waits for approval.
    description: >-
      {{ $labels.namespace }}/{{ $labels.model }} keeps its earlier revision.
      Run `enginefleet explain {{ $labels.model }} -n {{ $labels.namespace }}` to see what would be lost.

  - alert: ModelWaitingTooLong
    by: [namespace, model, reason]
    expr: enginefleet_model_wait_overdue
    summary: A model has waited for something for longer than is normal.
    description: >-
      {{ $labels.namespace }}/{{ $labels.model }} still waits: {{ $labels.reason }}.
      Run `enginefleet explain {{ $labels.model }} -n {{ $labels.namespace }}`.

  - alert: CanaryWithdrawn
    by: [namespace, model, reason]
    expr: enginefleet_model_failure{reason=~"CanaryFailed|CanaryDiffers|CanaryNotCompared"}
    summary: A canary gets no requests, because of its server errors or its answers.
    description: >-
      The last good release of {{ $labels.namespace }}/{{ $labels.model }} has all requests: {{ $labels.reason }}.
      Run `enginefleet explain {{ $labels.model }} -n {{ $labels.namespace }}`.

  - alert: ModelAccessBroken
    by: [namespace, model, reason]
    expr: enginefleet_model_failure{stage="Access"}
    summary: A model's tokens or certificate cannot be used, or no router is there to check them.
    description: >-
      Callers of {{ $labels.namespace }}/{{ $labels.model }} may be locked out: {{ $labels.reason }}.
      Run `enginefleet explain {{ $labels.model }} -n {{ $labels.namespace }}`.

  - alert: ServerRestarted
    by: [namespace, model, reason]
    expr: enginefleet_model_restarted
    summary: A model's server crashed, or was stopped after a CUDA fault, and has been restarted.
    description: >-
      A pod of {{ $labels.namespace }}/{{ $labels.model }} was restarted in the last hour: {{ $labels.reason }}.
      Run `enginefleet explain {{ $labels.model }} -n {{ $labels.namespace }}`.

  - alert: TuningFailed
    by: [namespace, model, gpu_class, reason]
    expr: enginefleet_model_tuning_failed
    summary: A model's search for a faster setting has failed, so the earlier setting serves.
    description: >-
      The tuning of {{ $labels.namespace }}/{{ $labels.model }} failed on {{ $labels.gpu_class }}.
      Run `enginefleet explain {{ $labels.model }} -n {{ $labels.namespace }}`.

  # No `by`: this and the next four come from the pods and the routers, and do not depend on the operator.
  - alert: ModelAnswersOnlyErrors
    expr: >-
      sum by (namespace, model, pod) (label_replace(
      sum by (namespace, pod, inference_model, model)
      (rate(nv_inference_request_failure{inference_model!="", reason!~"REJECTED|CANCELED"}[2m])) > 0
      unless sum by (namespace, pod, inference_model, model) (rate(nv_inference_request_success[2m])) > 0,
      "model", "$1", "inference_model", "(.*)"))
      or (sum by (namespace, model, pod) (rate(enginefleet_openai_requests_total{outcome="server_error"}[2m])) > 0
      unless sum by (namespace, model, pod) (rate(enginefleet_openai_requests_total{outcome="success"}[2m])) > 0)
    labels: {reason: OnlyErrors}
    summary: A pod is ready, yet a model in it fails every request.
    description: >-
      {{ $labels.namespace }}/{{ $labels.model }} answers only errors in the pod {{ $labels.pod }}.
      Run `enginefleet logs {{ $labels.model }} -n {{ $labels.namespace }} --serving`.

  - alert: RouterServerErrors
    expr: >-
      sum by (namespace, model, release, gpu_class) (rate(enginefleet_router_requests_total{outcome="server_error"}[5m]))
      / sum by (namespace, model, release, gpu_class) (rate(enginefleet_router_requests_total{outcome!="client_error"}[5m]))
      > {{ dig "RouterServerErrors" "abovePercent" 5 .Values.monitoring.alerts }} / 100
    labels: {reason: ServerErrors}
    summary: The pods of one release and GPU class fail too many requests.
    description: >-
      {{ $labels.namespace }}/{{ $labels.model }} fails {{ $value | humanizePercentage }} of its requests
      on {{ $labels.gpu_class }}, in release {{ $labels.release }}.
      Run `enginefleet logs {{ $labels.model }} -n {{ $labels.namespace }} --serving --release {{ $labels.release }}`.

  - alert: RouterSlowAnswers
    expr: >-
      histogram_quantile(0.99,
      sum by (namespace, model, release, gpu_class, le) (rate(enginefleet_router_request_seconds_bucket[5m])))
      > {{ dig "RouterSlowAnswers" "aboveSeconds" 30 .Values.monitoring.alerts }}
    labels: {reason: SlowAnswers}
    summary: The pods of one release and GPU class answer slowly.
    description: >-
      One request in a hundred to {{ $labels.namespace }}/{{ $labels.model }} takes {{ $value | humanizeDuration }}
      or more on {{ $labels.gpu_class }}, in release {{ $labels.release }}.

  - alert: RouterRefusing
    expr: sum by (namespace, model) (increase(enginefleet_router_expired_requests_total[5m])) > 0
    labels: {reason: NoPodReady}
    summary: A router held requests for as long as it may, and no pod came.
    description: >-
      Requests to {{ $labels.namespace }}/{{ $labels.model }} get 503 or UNAVAILABLE.
      Run `enginefleet explain {{ $labels.model }} -n {{ $labels.namespace }}`.

  - alert: RouterOverloaded
    expr: >-
      sum by (namespace, model) (increase(enginefleet_router_shed_requests_total[5m])) > 0
      or sum by (namespace, model) (min_over_time(enginefleet_router_queued_requests[5m])) > 0
    labels: {reason: Overloaded}
    summary: A model gets more requests than its pods can answer.
    description: >-
      Requests to {{ $labels.namespace }}/{{ $labels.model }} wait too long, and may get 503 or UNAVAILABLE.
      Raise its replicas, or see what limits its autoscaling.

  - alert: AgentSilent
    by: [node, runtime]
    expr: enginefleet_agent_up == 0
    labels: {reason: AgentNotReady}
    summary: A node's agent is not ready, or has never reported.
    description: >-
      The agent of runtime {{ $labels.runtime }} on {{ $labels.node }} is silent, so nothing is built or checked there.

  # No `expr`: it fires while `working` has no result. It has one reason, since a crash loop moves between
  # "not scraped", "no leader" and "no reconcile", and each change of a label would restart `for`.
  - alert: OperatorSilent
    labels: {reason: NotReconciling}
    summary: No operator is known to be working.
    description: >-
      The operator is not scraped, has no leader, or has stopped reconciling.
      Pods keep serving, but nothing changes, and the other alerts stay as they were.
