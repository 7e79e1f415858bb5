apiVersion: apps/v1
kind: Deployment
metadata:
  name: octavo-scheduler
spec:
  # A worker joins only one scheduler. To add a scheduler, deploy another copy of all the manifests.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: octavo, app.kubernetes.io/component: scheduler}
  template:
    metadata:
      labels: {app.kubernetes.io/name: octavo, app.kubernetes.io/component: scheduler}
    spec:
      enableServiceLinks: false  # service links would set variables such as OCTAVO_GRPC_PORT
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45  # longer than the preStop pause plus --shutdown-timeout
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: scheduler
          image: octavo-scheduler:0.2.0
          args: [scheduler, HuggingFaceTB/SmolLM2-135M-Instruct]
          env:
            - {name: OCTAVO_HOST, value: 0.0.0.0}
            - {name: OCTAVO_WORKER_BIND, value: "tcp://0.0.0.0:50052"}
            - {name: OCTAVO_STATE_DIR, value: /var/lib/octavo}
            - {name: OCTAVO_MAX_LORA_MEMORY, value: 2GiB}  # within the memory limit below
            # The pod does not start without both keys. For named teams, see patches/teams.yaml.
            - name: OCTAVO_API_KEY
              valueFrom: {secretKeyRef: {name: octavo-keys, key: OCTAVO_API_KEY}}
            - name: OCTAVO_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: octavo-keys, key: OCTAVO_ADMIN_KEY}}
          envFrom:
            - secretRef: {name: octavo-link}
            - secretRef: {name: octavo-hub, optional: true}  # HF_TOKEN
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: workers, containerPort: 50052}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:  # waits until every node has stopped sending the pod new connections
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 4Gi}
          securityContext: {allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: state, mountPath: /var/lib/octavo}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: state, persistentVolumeClaim: {claimName: octavo-state}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: octavo-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 4Gi}  # all the adapters, plus room to replace one
---
# For callers.
apiVersion: v1
kind: Service
metadata:
  name: octavo
spec:
  selector: {app.kubernetes.io/name: octavo, app.kubernetes.io/component: scheduler}
  ports:
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 8000}
---
# For workers and Prometheus. The scheduler is not ready until a worker has reached it.
apiVersion: v1
kind: Service
metadata:
  name: octavo-internal
spec:
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: octavo, app.kubernetes.io/component: scheduler}
  ports:
    - {name: workers, port: 50052}
    - {name: http, port: 8000}
