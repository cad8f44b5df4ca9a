# Lets the ranks pin memory past their node's limit, which a pod cannot raise. Kubernetes gives an
# added capability only to root, so the container starts as root, and at once becomes the usual user
# with IPC_LOCK alone. The namespace must then allow the `privileged` Pod Security standard.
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
                command:
                  - setpriv
                  - --reuid=10001
                  - --regid=10001
                  - --clear-groups
                  - --inh-caps=-all,+ipc_lock
                  - --ambient-caps=+ipc_lock
                  - ringattn-node
                securityContext:
                  runAsNonRoot: false
                  runAsUser: 0
                  capabilities:
                    add: [IPC_LOCK, SETGID, SETUID]
