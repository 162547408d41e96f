#!/bin/bash
# Runs the job until it succeeds or has had $1 attempts, then gives the machine back.
# Before that, it waits up to $2 minutes for the driver of an NVIDIA GPU.
# A machine that is shut down first leaves its group as it is, so the group replaces it.
# There is no `set -e`: no failure may keep this script from reaching the release.
set -m # each background command leads a process group

max_attempts=$1
driver_wait_minutes=$2
home=$(dirname "$0")
used=$(cat "$home/attempts" 2>/dev/null) # on disk, so that a job that crashes the machine is counted
used=${used:-0}

# Signals each of the command's process groups once, and succeeds if any is left. torchrun starts every rank
# in a session of its own, which may outlive it, so they are found by a variable that they inherit.
signal_job() {
  local pids group status=1
  pids=$(grep -lsxzF "CLOUDCKPT_JOB=$home" /proc/[0-9]*/environ | cut -d/ -f3 | paste -sd,)
  for group in $(printf '%s\n' $! $([[ $pids ]] && ps -o pgid= -p "$pids") | sort -u); do
    kill "-$1" -- "-$group" 2>/dev/null && status=0
  done
  return $status
}

# Signals the whole job and waits for all of it, because a shell in between would do neither.
stop() {
  trap '' TERM
  echo "$used" >"$home/attempts" # an interrupted attempt is no failure
  signal_job TERM
  while signal_job 0; do sleep 0.2; done
  exit 0
}
trap stop TERM

# In the background, because bash holds a signal back until a foreground command ends.
run() {
  "$@" </dev/null &
  wait $!
}

# Some images install the driver at their first boot. A job that began sooner would fail, or train on the CPU.
wait_for_driver() {
  local nvidia=0x10de tries=$((driver_wait_minutes * 6))
  if ((tries == 0)) || ! grep -qsx $nvidia "${DESTDIR:-}"/sys/bus/pci/devices/*/vendor; then return 0; fi
  echo "cloudckpt-job: waiting for the GPU driver"
  until run timeout 60 nvidia-smi &>/dev/null; do
    if ((tries-- == 0)); then
      echo "cloudckpt-job: nvidia-smi still fails after $driver_wait_minutes minutes. Use an image with a GPU" \
        "driver, or set driver_wait_minutes to 0 if the command installs one."
      return 1
    fi
    run sleep 10
  done
}

outcome=failed
wait_for_driver || max_attempts=0
while [[ $outcome == failed ]] && ((used < max_attempts)); do
  echo $((used + 1)) >"$home/attempts"
  echo "cloudckpt-job: attempt $((used + 1)) of $max_attempts"
  # An empty folder each time, so that a `git clone` in the command works again.
  cd "$(mktemp -d "$home/work.XXXXXX")" || true
  run env "CLOUDCKPT_JOB=$home" bash "$home/command"
  status=$?
  signal_job KILL # a straggler would keep its GPU, and could fence the next attempt
  echo "cloudckpt-job: the command exited with status $status"

  # A job that saw the cloud's notice exits up to 120 s before the machine stops, and its status does
  # not tell: torchrun turns 143 into 1, and a wrapper may turn it into 0. Still being here does.
  run sleep 180
  used=$((used + 1))
  if ((status == 0)); then outcome=finished; fi
done

echo "cloudckpt-job: $outcome; releasing the machine"
log="$home/$(date -u +%Y%m%dT%H%M%SZ)-$outcome.log"
journalctl --unit cloudckpt-job --lines 5000 --no-pager >"$log"
run timeout 120 bash "$home/keep-log" "$log" || echo "cloudckpt-job: could not store $log"

# Powering off would not do: the group would start another machine.
while true; do
  run timeout 120 bash "$home/release" || echo "cloudckpt-job: could not shrink the group; trying again"
  run sleep 60
done
