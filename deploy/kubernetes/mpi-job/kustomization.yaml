# The base's pods as a Kubeflow MPIJob. The launcher holds the coordinator, and runs mpirun.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - mpi-job.yaml
components:
  - ../templates
patches:
  - path: launcher.yaml
  - path: workers.yaml
  # An MPIJob has no scale to take a share of, and fails when a worker is evicted.
  - patch: |-
      apiVersion: policy/v1
      kind: PodDisruptionBudget
      metadata:
        name: ringattn-worker
      spec:
        maxUnavailable: null
        minAvailable: 2
replacements:
  - source: {kind: Deployment, name: ringattn-coordinator, fieldPath: spec.template}
    targets:
      - select: {kind: MPIJob}
        fieldPaths: [spec.mpiReplicaSpecs.Launcher.template]
  - source: {kind: StatefulSet, fieldPath: spec.template}
    targets:
      - select: {kind: MPIJob}
        fieldPaths: [spec.mpiReplicaSpecs.Worker.template]
