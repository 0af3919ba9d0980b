apiVersion: apps/v1
kind: Deployment
metadata:
  name: enginefleet-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginefleet.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  # The Lease keeps two operators from acting at once, so old and new pods may overlap.
  strategy:
    rollingUpdate: {maxSurge: 100%}
  selector:
    matchLabels: {{- include "enginefleet.operatorSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "enginefleet.operatorSelector" . | nindent 8 }}
    spec:
      serviceAccountName: enginefleet-operator
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
      tolerations: {{ toJson .Values.operator.tolerations }}
      {{- with .Values.operator.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "enginefleet.operatorSelector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        {{- if not .Values.assignedUserIds }}
        runAsUser: 65532
        runAsGroup: 65532
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ required "operator.image is required: build and push the Dockerfile's operator target" .Values.operator.image | quote }}
          args: [operator{{ if (.Values.tenantLogs).groups }}, --logs-port=8443{{ end }}]
          env:
            - name: ENGINEFLEET_SETTINGS
              value: {{ include "enginefleet.literal" (include "enginefleet.settings" .) }}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # kopf asks for the user's name, and this user has none in the image.
            - {name: USER, value: enginefleet}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: health, containerPort: 8081}
            - {name: logs, containerPort: 8443}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 20
            timeoutSeconds: 10
          resources: {{ toJson .Values.operator.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
