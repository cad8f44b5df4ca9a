# For the Prometheus operator, in the service's namespace.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ringattn
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: ringattn
      app.kubernetes.io/component: coordinator
  podMetricsEndpoints:
    - port: metrics
      authorization:
        credentials: {name: ringattn-tokens, key: metrics}
---
# A job of its own, so that a gateway that is up does not hide a coordinator that is down.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ringattn-gateway
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ringattn
      app.kubernetes.io/component: gateway
  podMetricsEndpoints:
    - port: http
      authorization:
        credentials: {name: ringattn-tokens, key: metrics}
