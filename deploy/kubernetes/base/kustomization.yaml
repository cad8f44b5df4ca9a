# One coordinator, a pod of 8 ranks on each GPU node, and gateways that take text.
# See docs/deploy-kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - settings.yaml
  - coordinator.yaml
  - workers.yaml
  - gateway.yaml
  - network.yaml
# For RDMA between nodes, add your fabric, and locked-memory unless the nodes set no limit on it.
# components:
#   - ../rdma/infiniband
#   - ../rdma/efa
#   - ../rdma/locked-memory
images:
  - name: ringattn
    newTag: 0.2.0
