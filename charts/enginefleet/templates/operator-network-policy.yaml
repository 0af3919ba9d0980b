{{- if dig "networkPolicies" true (default dict .Values.access) }}
# The operator's metrics name every tenant's models.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: enginefleet-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginefleet.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "enginefleet.operatorSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ include "enginefleet.prometheusPeers" . }}
      ports:
        - {protocol: TCP, port: 8080}
    # Build logs are asked for through the API server, whose address no chart can know. They need a model's token.
    - ports:
        - {protocol: TCP, port: 8443}
        - {protocol: TCP, port: 8081}
{{- end }}
