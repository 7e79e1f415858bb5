# These policies apply only if the cluster's network plugin enforces NetworkPolicy.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: octavo-scheduler
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: octavo, app.kubernetes.io/component: scheduler}
  policyTypes: [Ingress]
  ingress:
    # Callers and Prometheus: this namespace, and any with `kubectl label namespace NAME octavo-caller=true`.
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {octavo-caller: "true"}
      ports: [{port: 50051}, {port: 8000}]
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: octavo, app.kubernetes.io/component: worker}
      ports: [{port: 50052}]
---
# A worker needs no incoming connections. Its ranks talk only within the pod.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: octavo-worker
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: octavo, app.kubernetes.io/component: worker}
  policyTypes: [Ingress]
