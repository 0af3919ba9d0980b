{{- $agent := .Values.agent }}
{{- $access := $agent.gpuAccess }}
{{- $reserves := and $agent.reserveGpus (not .Values.serving.dra.enabled) }}
{{- range $name, $runtime := .Values.runtimes }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: enginefleet-agent-{{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "enginefleet.labels" $ | nindent 4 }}
spec:
  selector:
    matchLabels:
      enginefleet.dev/role: agent
      enginefleet.dev/runtime: {{ quote $name }}
  # Serving does not depend on the agent, so many may restart at once.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 50%}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: enginefleet
        enginefleet.dev/role: agent
        enginefleet.dev/runtime: {{ quote $name }}
      annotations: {{ toJson $access.podAnnotations }}
    spec:
      serviceAccountName: enginefleet-agent
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      nodeSelector: {{ merge dict (default dict $runtime.nodeSelector) (default dict $agent.nodeSelector) | toJson }}
      affinity: {{ toJson $agent.affinity }}
      tolerations: {{ toJson $agent.tolerations }}
      {{- with $access.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with $agent.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: agent
          image: {{ required (printf "runtimes.%s.builderImage is required: build and push the Dockerfile's builder target" $name) $runtime.builderImage | quote }}
          args:
            - agent
            - --runtime-name={{ $name }}
            - {{ include "enginefleet.literal" (print "--cache=" $agent.cache.hostPath) }}
            - --cache-quota-mib={{ int $agent.cache.quotaMiB }}
            - --check-interval={{ int $agent.checkIntervalSeconds }}
            {{- if $reserves }}
            - --pod-resources-socket=/pod-resources/kubelet.sock
            {{- end }}
            {{- with $.Values.engineStore.uri }}
            - {{ include "enginefleet.literal" (print "--engine-store=" .) }}
            {{- end }}
          env:
            - name: ENGINEFLEET_RUNTIME
              value: {{ include "enginefleet.literal" (include "enginefleet.runtime" $runtime) }}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: MEMORY_LIMIT_BYTES
              valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: "1"}}
            {{- range $access.env }}
            - {{ toJson . }}
            {{- end }}
          {{- with $.Values.engineStore.secretName }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: transfer, containerPort: 8443}
          startupProbe:
            httpGet: {path: /healthz, port: transfer, scheme: HTTPS}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 1800
          livenessProbe:
            httpGet: {path: /healthz, port: transfer, scheme: HTTPS}
            periodSeconds: 30
            timeoutSeconds: 10
          resources: {{ toJson $agent.resources }}
          securityContext:
            # Root owns the cache. Every model is parsed and built by an unprivileged child.
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if $access.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [CHOWN, DAC_OVERRIDE, FOWNER, KILL, SETGID, SETUID]
            {{- end }}
          volumeMounts:
            - {name: cache, mountPath: {{ quote $agent.cache.hostPath }}}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- if $reserves }}
            - {name: pod-resources, mountPath: /pod-resources, readOnly: true}
            {{- end }}
            {{- range $access.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: cache
          hostPath: {path: {{ quote $agent.cache.hostPath }}, type: DirectoryOrCreate}
        # The usual token, but closed to the build children.
        - name: token
          projected:
            defaultMode: 256
            sources:
              - serviceAccountToken: {path: token}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
        {{- if $reserves }}
        # The directory, not the socket, so that it survives a restart of the kubelet.
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" $agent.kubeletDirectory | quote }}, type: Directory}
        {{- end }}
        {{- range $access.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
