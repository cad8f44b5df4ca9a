# InfiniBand or RoCE, from the RDMA shared device plugin. Your cluster chooses the resource's name.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: ringattn-worker
      spec:
        template:
          spec:
            containers:
              - name: ranks
                resources:
                  limits: {rdma/rdma_shared_device_a: 1}
