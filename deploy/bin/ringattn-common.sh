# shellcheck shell=bash
# What ringattn-launch, ringattn-node and ringattn-rank share. They source it.

fail() { echo "error: $*" >&2; exit 2; }
usage() { sed -n '2,/^set /s/^# //p' "$0"; }
alive() { kill -0 "$1" 2>/dev/null; }

# stop PID...: sends SIGTERM, and waits until they have ended.
stop() {
  local pid
  kill "$@" 2>/dev/null || true
  for pid; do
    while alive "$pid"; do wait "$pid" || true; done
  done
}

# supervise LABEL READY_FILE STALL_SECONDS COMMAND...
# Runs COMMAND until SIGTERM, and starts it again whenever it ends. The delay doubles from 1 s to
# 8 s, and a minute of life resets it. A first run that fails before it is up has a fault in its
# settings, so its status is returned instead. A command is up once it has made READY_FILE, or if
# that is '', after half a minute. It is killed if it then leaves the file untouched for
# STALL_SECONDS, unless that is 0.
supervise() {
  local label=$1 ready_file=$2 stall_seconds=$3 child='' stopping='' up='' delay=1 started status
  shift 3
  trap 'stopping=yes; [[ -z $child ]] || kill "$child" 2>/dev/null || true' TERM
  trap '' INT HUP # A terminal signals the whole group, but the script decides what stops when.
  while [[ -z $stopping ]]; do
    started=$SECONDS
    "$@" &
    child=$!
    watch_child 2>/dev/null # bash would report a child that is killed.
    [[ -n $stopping ]] || { wait "$child" 2>/dev/null && status=0 || status=$?; }
    [[ -z $stopping ]] || { stop "$child"; break; }
    child=''
    # A worker that is killed leaves its empty file. One with text in it was named by mistake.
    [[ $stall_seconds == 0 || -s $ready_file ]] || rm -f "$ready_file"
    if [[ -z $up ]] && ((status > 0 && status < 128)); then return "$status"; fi
    up=yes
    ((SECONDS - started < 60)) || delay=1
    echo "$label ended with status $status, and will start again in $delay s" >&2
    sleep "$delay" &
    child=$!
    wait "$child" || true
    child=''
    ((delay == 8)) || delay=$((2 * delay))
  done
}

# For supervise, whose variables it uses. Returns once the child has ended, or needs no watching.
# It counts its own pauses, so that a job that was suspended as a whole does not seem stalled.
watch_child() {
  local touched='' last quiet=0
  while [[ -z $stopping ]] && alive "$child" && [[ -z $up || $stall_seconds != 0 ]]; do
    last=$touched
    touched=$(stat -c %y "$ready_file") || touched=''
    # The file must be there twice, as a worker makes it for an instant to see that it can.
    if [[ -n $last && -n $touched ]]; then up=yes; fi
    if [[ -z $ready_file ]] && ((SECONDS - started > 30)); then up=yes; fi
    if [[ -n $touched && $touched == "$last" ]]; then quiet=$((quiet + 1)); else quiet=0; fi
    if ((stall_seconds > 0 && quiet > 2 * stall_seconds)); then
      echo "$label has stalled, and will be killed"
      kill -KILL "$child" || true
      return
    fi
    sleep 0.5 || true
  done
}

# run_rank RANK LOCAL_RANK READY_FILE [WORKER]: supervises one worker. One that the coordinator has
# dropped as stalled gets twice as long again to wake.
run_rank() {
  local timeout=10
  if [[ ${RINGATTN_HEARTBEAT_TIMEOUT:-} =~ ^([0-9]+)(\.[0-9]*)?$ ]]; then
    timeout=$((10#${BASH_REMATCH[1]}))
  fi
  supervise "rank $1" "$3" $((3 * (timeout > 0 ? timeout : 1))) \
    "${4:-ringattn-worker}" --rank "$1" --local-rank "$2" --ready-file "$3"
}

# RDMA pins the memory that it sends, and SLURM and sshd often leave the soft limit for that low.
allow_locked_memory() { ulimit -Sl hard; }

# Names each RINGATTN_ variable that is neither a flag of some program nor a launcher's own.
warn_of_unread_variables() {
  local name flag helps own='NODE|FIRST_NODE|ENV_FILE|HTTP|TEI_GRPC|REVISION|BIN_DIR|PYTHON'
  helps=$({ ringattn-coordinator --help; ringattn-worker --help; ringattn gateway --help; } \
    2>/dev/null) || true
  for name in "${!RINGATTN_@}"; do
    flag=${name#RINGATTN_}
    [[ -n ${!name} && ! $flag =~ ^($own)$ ]] || continue
    flag=${flag,,}
    [[ $name == "${name^^}" && $helps == *$'\n'"  --${flag//_/-}"[[:space:]]* ]] ||
      echo "warning: $name is set, but nothing reads it" >&2
  done
}
