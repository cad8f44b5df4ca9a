# The base's pods as a LeaderWorkerSet, which schedules, scales and upgrades them as a group.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - leader-worker-set.yaml
components:
  - ../templates
patches:
  - path: workers.yaml
replacements:
  - source: {kind: Deployment, name: ringattn-coordinator, fieldPath: spec.template}
    targets:
      - select: {kind: LeaderWorkerSet}
        fieldPaths: [spec.leaderWorkerTemplate.leaderTemplate]
  - source: {kind: StatefulSet, fieldPath: spec.template}
    targets:
      - select: {kind: LeaderWorkerSet}
        fieldPaths: [spec.leaderWorkerTemplate.workerTemplate]
