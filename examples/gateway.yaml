# A model offered outside the cluster, over HTTPS and gRPC, to callers with a token. It sleeps when nobody calls.
# docs/gateway.md has the two Secrets that it needs, and the clients' calls.
apiVersion: enginefleet.dev/v1alpha1
kind: InferenceModel
metadata:
  name: minilm
  namespace: ml
spec:
  storageUri: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
  sleepAfterSeconds: 900
  router:
    wakeTimeoutSeconds: 300
    accessLog: true
  access:
    tokenSecretName: minilm-tokens
    from:
      # Where the gateway's proxy pods run. That is not always the Gateway's own namespace.
      - namespaceSelector:
          matchLabels: {kubernetes.io/metadata.name: gateway}
---
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: models
  namespace: gateway
spec:
  gatewayClassName: traefik # one of `kubectl get gatewayclasses`
  listeners:
    - name: https
      protocol: HTTPS
      port: 443
      hostname: "*.models.example.com"
      tls:
        certificateRefs:
          - name: models-tls
      allowedRoutes:
        namespaces:
          from: Selector
          selector:
            matchLabels: {kubernetes.io/metadata.name: ml}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: minilm
  namespace: ml
spec:
  parentRefs:
    - {name: models, namespace: gateway}
  hostnames: [minilm.models.example.com]
  rules:
    - backendRefs:
        - {name: minilm, port: 8000}
      # Longer than wakeTimeoutSeconds, or the gateway gives up on the request that wakes the model.
      timeouts: {request: 360s}
---
# A gateway may refuse an HTTPRoute and a GRPCRoute that share a hostname.
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata:
  name: minilm
  namespace: ml
spec:
  parentRefs:
    - {name: models, namespace: gateway}
  hostnames: [minilm-grpc.models.example.com]
  rules:
    - backendRefs:
        - {name: minilm, port: 8001}
