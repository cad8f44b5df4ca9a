# For clients. It has an endpoint only while jobs can run.
apiVersion: v1
kind: Service
metadata:
  name: ringattn
spec:
  selector:
    app.kubernetes.io/name: ringattn
    app.kubernetes.io/component: coordinator
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
---
# For workers, which must reach the coordinator before it can be ready. Being headless, it lets
# the coordinator see their own addresses.
apiVersion: v1
kind: Service
metadata:
  name: ringattn-coordinator
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: ringattn
    app.kubernetes.io/component: coordinator
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
# For clients that send text.
apiVersion: v1
kind: Service
metadata:
  name: ringattn-gateway
spec:
  selector:
    app.kubernetes.io/name: ringattn
    app.kubernetes.io/component: gateway
  ports:
    - {name: http, port: 80, targetPort: http}
    - {name: tei-grpc, port: 8081, targetPort: tei-grpc, appProtocol: grpc}
---
# Ranks trust each other, on ports that NCCL picks, so only the daemons' own pods reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ringattn
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: ringattn
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: ringattn
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [coordinator, worker]}
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels:
              ringattn-client: "true"
      ports:
        - port: grpc
        - port: http
        - port: tei-grpc
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: metrics
        - port: http
