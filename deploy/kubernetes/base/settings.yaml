# The daemons and the gateway read their flags from here: RINGATTN_MAX_CALLS is --max-calls, and so on.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ringattn
data:
  # A name on the Hugging Face hub, or a folder on a volume that you add to the worker pods.
  RINGATTN_MODEL_NAME: sentence-transformers/all-MiniLM-L6-v2
  # Each pod fetches for itself, and a ring refuses ranks whose models differ. So for a branch that
  # may move, add RINGATTN_REVISION with a commit.
  # Worker pods times RINGATTN_LOCAL_RANKS, which is also each pod's count of GPUs.
  RINGATTN_RANKS: "16"
  RINGATTN_LOCAL_RANKS: "8"
  RINGATTN_DEVICE: cuda
  RINGATTN_DRAIN_TIMEOUT: "45"
  RINGATTN_COORDINATOR_TIMEOUT: "600"
  # Each node's kubelet brings a changed Secret in its own time, which may pass a minute.
  RINGATTN_TOKEN_GRACE: "180"
  # The gateway's. If you change a port, change it in gateway.yaml too.
  RINGATTN_HTTP: "0.0.0.0:8080"
  RINGATTN_TEI_GRPC: "0.0.0.0:8081"
---
# It is shipped empty, and no pod starts until it has the keys client, worker and metrics.
apiVersion: v1
kind: Secret
metadata:
  name: ringattn-tokens
type: Opaque
