# Scales examples/minilm.yaml by the requests that wait in Triton's queue.
# Take `replicas` out of the model's manifest, or each apply undoes the autoscaler's work.
# A model's own `autoscaling`, as in minilm-autoscaled.yaml, needs no adapter. Give a model one or the other.
#
# It needs the chart's PodMonitors, and this under `rules.custom` in prometheus-adapter's chart:
#
#   - seriesQuery: nv_inference_pending_request_count{namespace!="",pod!=""}
#     resources:
#       overrides:
#         namespace: {resource: namespace}
#         pod: {resource: pod}
#     name: {as: triton_queued_requests}
#     metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[2m]))
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: minilm
spec:
  # The model, not its Deployment, whose replicas the operator sets.
  scaleTargetRef:
    apiVersion: enginefleet.dev/v1alpha1
    kind: InferenceModel
    name: minilm
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: triton_queued_requests}
        target: {type: AverageValue, averageValue: "4"}
  behavior:
    # A GPU node is slow to get back.
    scaleDown: {stabilizationWindowSeconds: 600}
