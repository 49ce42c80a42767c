apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector:
    app.kubernetes.io/name: chat-worker
    app.kubernetes.io/component: gateway
  ports:
    - { name: http, port: 80, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: chat-worker
      app.kubernetes.io/component: gateway
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: chat-worker
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: chat-worker
        app.kubernetes.io/component: gateway
    spec:
      # The sleep below, CHAT_WORKER_SHUTDOWN_TIMEOUT, and time to exit.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: gateway
          image: chat-worker:relay
          imagePullPolicy: Always
          args: [gateway]
          envFrom:
            - configMapRef: { name: settings }
          env:
            - name: CHAT_WORKER_COORDINATOR_KEY
              valueFrom:
                secretKeyRef: { name: chat-worker, key: redis-password }
            - { name: CHAT_WORKER_KEYS_FILE, value: /etc/chat-worker/keys.toml }
          ports:
            - { name: http, containerPort: 8080 }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          # SIGTERM closes the port, so it waits until the Service has stopped sending requests here.
          lifecycle:
            preStop:
              sleep: { seconds: 5 }
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            # Room for the largest bodies and the largest image at once, beside thousands of streams.
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: keys, mountPath: /etc/chat-worker, readOnly: true }
      volumes:
        - name: keys
          secret:
            secretName: chat-worker
            items:
              - { key: keys.toml, path: keys.toml }
