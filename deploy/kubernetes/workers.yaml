apiVersion: apps/v1
kind: Deployment
metadata:
  name: octavo-worker
spec:
  strategy:
    # An old worker leaves first, so that a rollout needs no spare GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: octavo, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: octavo, app.kubernetes.io/component: worker}
    spec:
      enableServiceLinks: false  # service links would set variables such as OCTAVO_GRPC_PORT
      automountServiceAccountToken: false
      shareProcessNamespace: true  # as PID 1, a hung worker would ignore its own alarm
      terminationGracePeriodSeconds: 40  # SIGTERM drains the worker, within --shutdown-timeout
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: worker
          image: octavo-worker:0.2.0
          args: [worker]
          env:
            - {name: OCTAVO_SCHEDULER, value: "tcp://octavo-internal:50052"}
            - {name: OCTAVO_READY_FILE, value: /tmp/octavo-ready}
          envFrom:
            - secretRef: {name: octavo-link}
            - secretRef: {name: octavo-hub, optional: true}  # HF_TOKEN
          # No liveness probe is needed: a worker exits when a step hangs.
          readinessProbe:
            exec: {command: [test, -e, /tmp/octavo-ready]}
            periodSeconds: 5
          resources:
            # Threads and the KV cache follow these limits. For GPUs, see patches/gpu.yaml.
            limits: {cpu: "2", memory: 4Gi}
          securityContext: {allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: triton, mountPath: /var/cache/triton}
            - {name: shm, mountPath: /dev/shm}  # NCCL needs more than the usual 64 MB
      volumes:
        - {name: models, emptyDir: {}}
        # Compiled and tuned GPU kernels. A persistent volume would keep them for new pods too.
        - {name: triton, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
---
# Needs a metrics adapter that offers octavo:num_requests_waiting as an external metric.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: octavo-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: octavo-worker}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: External
      external:
        metric: {name: octavo_num_requests_waiting}
        target: {type: AverageValue, averageValue: "4"}
  behavior:
    scaleDown:  # slowly, since a fleet that just keeps up has an empty queue too
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
