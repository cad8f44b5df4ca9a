#!/usr/bin/env bash
# Serves on every GPU of the allocation, with the coordinator on its first node:
#   RINGATTN_MODEL=/models/e5 sbatch --nodes 2 serve.sbatch
# The job's output gives the address. Every RINGATTN_ variable reaches the daemons as a flag.
#
#SBATCH --job-name=ringattn
#SBATCH --output=ringattn-%j.out
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=08:00:00
# A lost node does not end the job. Two minutes before its limit, this script is told to drain.
#SBATCH --no-kill
#SBATCH --signal=B:TERM@120
set -euo pipefail

export RINGATTN_RANKS=$((SLURM_JOB_NUM_NODES * SLURM_NTASKS_PER_NODE))
export RINGATTN_LISTEN=${RINGATTN_LISTEN:-0.0.0.0:50051}
export RINGATTN_DEVICE=${RINGATTN_DEVICE:-cuda}
export RINGATTN_DRAIN_TIMEOUT=${RINGATTN_DRAIN_TIMEOUT:-60}
# CPU ranks share their node. A GPU rank has its own device, whether it is shown one or all.
if [[ $RINGATTN_DEVICE == cpu ]]; then export RINGATTN_LOCAL_RANKS=$SLURM_NTASKS_PER_NODE; fi

if [[ -z ${RINGATTN_TOKEN_FILE:-}${RINGATTN_TLS_CLIENT_CA:-}${RINGATTN_INSECURE:-} ]]; then
  export RINGATTN_TOKEN_FILE=$PWD/ringattn-$SLURM_JOB_ID.token
  (umask 077; od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$RINGATTN_TOKEN_FILE")
  echo "Clients need --token-file $RINGATTN_TOKEN_FILE"
fi

# SLURM numbers the tasks, so no MPI plugin is needed. The step goes on when a task is lost.
exec ringattn-launch srun --mpi=none --export=ALL --cpu-bind=none \
  --ntasks="$RINGATTN_RANKS" --no-kill --kill-on-bad-exit=0 --wait=0 ringattn-rank
