#!/bin/bash
# Usage: sbatch examples/slurm.sh my.yaml train.shard=true
#SBATCH --nodes=8 --ntasks-per-node=1 --gpus-per-node=8 --time=12:00:00
#SBATCH --requeue --open-mode=append --signal=B:USR1@300

# torchrun would kill its workers 30 seconds after a signal, perhaps in the middle of their save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# The warning comes to this script alone. scancel passes it on to the job's step, which then saves and stops.
trap 'is_out_of_time=yes; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# When one node's task dies, srun ends the others, which would otherwise wait for it for two hours.
srun --kill-on-bad-exit torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$head:29500" -m forktune train "$@" &
step=$!
wait "$step"
status=$?

if [ -n "${is_out_of_time:-}" ]; then
    wait "$step" # the first wait ended at the signal
    status=$?
    if [ "$status" -ne 0 ]; then
        scontrol requeue "$SLURM_JOB_ID" # the same command resumes
    fi
fi
exit "$status"
