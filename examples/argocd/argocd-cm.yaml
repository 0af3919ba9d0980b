# Teaches Argo CD the health of an InferenceModel. Merge it into your argocd-cm; applying it would drop other keys:
#
#   kubectl -n argocd patch configmap argocd-cm --type merge --patch-file examples/argocd/argocd-cm.yaml
#
# With Argo CD's chart, put the key under `configs.cm`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
data:
  resource.customizations.health.enginefleet.dev_InferenceModel: |
    -- Conditions of an earlier generation say nothing about the spec that was just synced.
    if obj.status == nil or obj.status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the operator to see this spec"}
    end

    local holds = {}
    local message = "Waiting for the operator to report"
    for _, condition in ipairs(obj.status.conditions or {}) do
      holds[condition.type] = condition.status == "True"
      if condition.type == "Ready" then
        message = condition.reason .. ": " .. (condition.message or "")
      end
    end

    if obj.spec.suspend then
      return {status = "Suspended", message = message}
    elseif holds.Stalled then
      return {status = "Degraded", message = message}
    elseif holds.Ready then
      -- Even where one GPU class has failed: every replica serves, and the message names the failure.
      return {status = "Healthy", message = message}
    end
    return {status = "Progressing", message = message}
