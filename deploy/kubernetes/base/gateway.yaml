# It keeps no state, so any number can run. `replicas` is left to `kubectl scale` or an autoscaler.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ringattn-gateway
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ringattn
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ringattn
        app.kubernetes.io/component: gateway
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 60
      containers:
        - name: gateway
          image: ringattn
          command: [ringattn, gateway, --server, "ringattn:50051"]
          envFrom:
            - configMapRef: {name: ringattn}
          env:
            # One for each core that it requests.
            - {name: RINGATTN_PROCESSES, value: "4"}
            - {name: RINGATTN_TOKEN_FILE, value: /run/secrets/ringattn/client}
            - {name: RINGATTN_METRICS_TOKEN_FILE, value: /run/secrets/ringattn/metrics}
            - {name: XDG_CACHE_HOME, value: /tmp/cache}
          ports:
            - {name: http, containerPort: 8080}
            - {name: tei-grpc, containerPort: 8081}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          # Health says 503 while the service is away, which is no cause for a restart.
          livenessProbe:
            tcpSocket: {port: http}
            failureThreshold: 6
          # Requests still arrive until every node has learnt that the pod is going.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "4", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tokens, mountPath: /run/secrets/ringattn, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tokens
          secret:
            secretName: ringattn-tokens
            items:
              - {key: client, path: client}
              - {key: metrics, path: metrics}
        - name: tmp
          emptyDir: {}
