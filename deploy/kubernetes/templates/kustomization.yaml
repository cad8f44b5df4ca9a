# For the overlays, whose operators make the pods and their DNS names.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  # The base's daemons lend their pod templates, and are left out of the output.
  - target: {group: apps, name: "ringattn-(coordinator|worker)"}
    patch: |-
      apiVersion: apps/v1
      kind: Any
      metadata:
        name: any
        annotations:
          config.kubernetes.io/local-config: "true"
  - patch: |-
      $patch: delete
      apiVersion: v1
      kind: Service
      metadata:
        name: ringattn-coordinator
