apiVersion: apps/v1
kind: Deployment
metadata:
  name: ringattn-coordinator
spec:
  template:
    spec:
      containers:
        - name: coordinator
          command: [/usr/local/share/ringattn/mpirun/serve, $(RINGATTN_RANKS)]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # Workers dial this address, as they cannot resolve the launcher's bare host name.
            - {name: RINGATTN_LISTEN, value: "$(POD_IP):50051"}
            # The ranks take their settings from their own pods, which save them here.
            - {name: RINGATTN_ENV_FILE, value: /run/ringattn/environment}
            # The gateway has pods of its own.
            - {name: RINGATTN_HTTP, value: ""}
            - {name: RINGATTN_TEI_GRPC, value: ""}
