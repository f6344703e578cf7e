#!/usr/bin/env bash
# Trains under Slurm, stops before the wall time, and requeues itself until the run is finished.
#
#   sbatch [sbatch options] scripts/slurm.sbatch RUN CONFIG [key=value ...]
#
# Submit it from a shell where `hvd-rl` is on PATH, after `hvd-rl install-horovod --mpi`.
# For GPUs, add --gpus-per-node and as many --ntasks-per-node. For hosts that only act, add a second group after a colon:
#
#   sbatch --gpus-per-node=1 --ntasks-per-node=1 : --nodes=8 --ntasks-per-node=1 --cpus-per-task=16 scripts/slurm.sbatch ...
#SBATCH --job-name=hvd-rl
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

refuse() { echo "error: $1" >&2; exit 2; }
[[ $# -ge 2 && -n ${SLURM_JOB_ID:-} ]] || refuse "Submit it as: sbatch scripts/slurm.sbatch RUN CONFIG [key=value ...]"
command -v hvd-rl >/dev/null || refuse "hvd-rl is not on PATH. Activate its virtualenv, then submit again."
run=$1
shift

# The margin has to cover the last round and one checkpoint.
margin=${STOP_MARGIN_SECONDS:-120}
[[ $margin =~ ^[1-9][0-9]*$ ]] || refuse "STOP_MARGIN_SECONDS is $margin. Give a whole number of seconds."
end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs "$SLURM_JOB_ID" --format %e | sort -n | head -n 1)
if [[ $end =~ ^[0-9]+$ ]]; then # otherwise there is no wall time
  budget=$((end - $(date +%s) - margin))
  ((budget > 0)) || refuse "The wall time is within the margin of $margin s. Raise --time, or lower STOP_MARGIN_SECONDS."
  set -- "$@" "train.max_seconds=$budget"
fi

says() { grep -Eqs "\"$1\": *\"$2" "$run/summary.json"; }
progress() { grep -Eos '"(env_steps|updates)": *[0-9]+' "$run/summary.json" || true; }
earlier=$(progress)
train=(hvd-rl train "$@" --run "$run")
step=(--cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "${train[@]}")
if [[ -n ${SLURM_HET_SIZE:-} ]]; then # one step across all groups of hosts, each with its own cores
  step=()
  for ((group = 0; group < SLURM_HET_SIZE; group++)); do
    cpus=SLURM_CPUS_PER_TASK_HET_GROUP_$group
    ((group == 0)) || step+=(:)
    step+=(--het-group="$group" --cpus-per-task="${!cpus:-1}" "${train[@]}")
  done
fi
status=0
srun --mpi=pmix --kill-on-bad-exit "${step[@]}" || status=$?

if ((status == 0)) && { says status finished || says stop_reason train.stop_at_return; }; then
  exit 0
fi
# Only a stop for time is requeued: a failure would repeat, and a STOP file means it.
if says stop_reason train.max_seconds; then
  # Otherwise the summary is an earlier attempt's, or the job would be requeued for ever.
  if [[ $(progress) != "$earlier" ]]; then
    echo "Out of time: requeueing job $SLURM_JOB_ID." >&2
    exec scontrol requeue "$SLURM_JOB_ID"
  fi
  echo "This attempt made no progress. Unless there is an error above, raise --time." >&2
fi
echo "$run is not finished, and the job is not requeued. Submit it again to resume it." >&2
exit $((status ? status : 1))
