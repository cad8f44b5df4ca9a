# AWS's EFA, from its device plugin. A p5.48xlarge has 32 devices. The image needs aws-ofi-nccl.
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
                env:
                  - {name: FI_PROVIDER, value: efa}
                resources:
                  limits: {vpc.amazonaws.com/efa: 32, hugepages-2Mi: 5120Mi}
