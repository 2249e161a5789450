# One server on one GPU. docs/deployment.md says what to change.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: latentserve-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: latentserve
spec:
  replicas: 1
  strategy:
    type: Recreate # the new pod needs the old one's GPU and volume
  selector:
    matchLabels:
      app: latentserve
  template:
    metadata:
      labels:
        app: latentserve
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 140 # the pause before SIGTERM, --shutdown-timeout, and time to exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: latentserve
          image: registry.example.com/latentserve:1 # built from the Dockerfile
          args: [deepseek-ai/DeepSeek-V2-Lite-Chat, --shutdown-timeout, "120"]
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: { name: latentserve, key: api-key }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: latentserve, key: hf-token, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "4", memory: 32Gi }
            limits: { memory: 32Gi, nvidia.com/gpu: 1 }
          startupProbe: # an hour, for the first download
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop: # SIGTERM closes the port at once, so the Service must drop the pod first
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: cache
          persistentVolumeClaim:
            claimName: latentserve-cache
        - name: tmp
          emptyDir: {}
        - name: shm # for NCCL, with several GPUs
          emptyDir: { medium: Memory, sizeLimit: 8Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: latentserve
spec:
  selector:
    app: latentserve
  ports:
    - { name: http, port: 8000, targetPort: http }
