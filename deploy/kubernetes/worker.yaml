# A pod for each GPU. It has no `replicas`, since autoscaling.yaml sets that.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  progressDeadlineSeconds: 1800
  # An update must not need a spare GPU. The replies of a pod that goes move to another, or wait for one.
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 1 }
  selector:
    matchLabels:
      app.kubernetes.io/name: chat-worker
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: chat-worker
        app.kubernetes.io/component: worker
    spec:
      # CHAT_WORKER_DRAIN_TIMEOUT, and time to store the last events.
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: worker
          image: chat-worker:cuda
          imagePullPolicy: Always
          envFrom:
            - configMapRef: { name: settings }
          env:
            - name: CHAT_WORKER_COORDINATOR_KEY
              valueFrom:
                secretKeyRef: { name: chat-worker, key: redis-password }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: chat-worker, key: hf-token, optional: true }
          ports:
            - { name: http, containerPort: 8080 }
          # /health answers while the model downloads, so no probe has to guess how long that takes.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 10
            failureThreshold: 12
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            # The volumes below are ephemeral storage, so this has to hold the model's files.
            requests: { cpu: "2", memory: 8Gi, ephemeral-storage: 32Gi }
            limits: { memory: 16Gi, nvidia.com/gpu: 1 }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        # Each new pod downloads the model. A ReadWriteMany claim here spares it that.
        - { name: models, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
