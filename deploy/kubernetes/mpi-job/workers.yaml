apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ringattn-worker
spec:
  template:
    spec:
      containers:
        - name: ranks
          args: [host, /usr/sbin/sshd, -De, -f, /etc/ringattn/sshd_config]
          env:
            - {name: RINGATTN_ENV_FILE, value: /run/ringattn/environment}
            # mpirun gives these.
            - {name: RINGATTN_NODE, $patch: delete}
            - {name: RINGATTN_COORDINATOR, $patch: delete}
          readinessProbe:
            exec: null
            tcpSocket: {port: 2222}
          livenessProbe: null
