{{- $agent := .Values.agent }}
{{- $access := $agent.gpuAccess }}
{{- $mps := default dict .Values.mps }}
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
      affinity: {{ include "enginefleet.agentAffinity" $ }}
      tolerations: {{ toJson $agent.tolerations }}
      {{- with $access.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with $agent.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with $agent.cache.selinuxContext }}
      # The kubelet relabels no host path. What the agent then writes there inherits the type.
      initContainers:
        - name: label-cache
          image: {{ quote $runtime.builderImage }}
          command: [python3, -I, -c, "import os, sys; os.setxattr(sys.argv[1], 'security.selinux', sys.argv[2].encode())"]
          args: [/cache, {{ quote . }}]
          resources: {{ toJson $agent.resources }}
          securityContext: {runAsUser: 0, privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      {{- end }}
      containers:
        - name: agent
          image: {{ required (printf "runtimes.%s.builderImage is required: build and push the Dockerfile's builder target" $name) $runtime.builderImage | quote }}
          args:
            - agent
            - --runtime-name={{ $name }}
            - {{ include "enginefleet.literal" (print "--cache=" $agent.cache.hostPath) }}
            - --cache-quota-mib={{ int $agent.cache.quotaMiB }}
            - --build-memory-base-mib={{ int (default 8192 $agent.buildMemoryBaseMiB) }}
            - --check-interval={{ int $agent.checkIntervalSeconds }}
            {{- if $agent.reserveGpus }}
            - --pod-resources-socket=/pod-resources/kubelet.sock
            {{- end }}
            {{- if $.Values.serving.dra.enabled }}
            - --dra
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
            {{- if $mps.enabled }}
            - {name: CUDA_MPS_PIPE_DIRECTORY, value: "/mps/{{ $mps.resourceName }}/pipe"}
            {{- end }}
            {{- if and $.Values.engineStore.uri $.Values.source.caBundle }}
            - {name: ENGINEFLEET_CA_BUNDLE, value: {{ include "enginefleet.literal" $.Values.source.caBundle }}}
            {{- end }}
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
            # Root owns the cache. Every model is parsed and built by an unprivileged subprocess.
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if $access.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              # NET_ADMIN and SYS_ADMIN give each build a network namespace of its own. A build gets no capability.
              add: [CHOWN, DAC_OVERRIDE, FOWNER, KILL, NET_ADMIN, SETGID, SETUID, SYS_ADMIN]
            {{- end }}
          volumeMounts:
            - {name: cache, mountPath: {{ quote $agent.cache.hostPath }}}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $mps.enabled }}
            - {name: mps, mountPath: /mps, mountPropagation: HostToContainer}
            - {name: shm, mountPath: /dev/shm, mountPropagation: HostToContainer}
            {{- else }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- if $agent.reserveGpus }}
            - {name: pod-resources, mountPath: /pod-resources, readOnly: true}
            {{- end }}
            {{- range $access.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: cache
          hostPath: {path: {{ quote $agent.cache.hostPath }}, type: DirectoryOrCreate}
        # The usual service account token, in a form that builds cannot read.
        - name: token
          projected:
            defaultMode: 256
            sources:
              - serviceAccountToken: {path: token}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
        - {name: tmp, emptyDir: {}}
        {{- if $mps.enabled }}
        - name: mps
          hostPath: {path: {{ quote $mps.root }}, type: DirectoryOrCreate}
        - name: shm
          hostPath: {path: {{ printf "%s/shm" $mps.root | quote }}, type: DirectoryOrCreate}
        {{- else }}
        - {name: shm, emptyDir: {medium: Memory}}
        {{- end }}
        {{- if $agent.reserveGpus }}
        # The directory, not the socket, so that it survives a restart of the kubelet.
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" $agent.kubeletDirectory | quote }}, type: Directory}
        {{- end }}
        {{- range $access.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
