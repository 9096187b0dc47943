#!/bin/bash
# sbatch examples/train.slurm config.toml [KEY=VALUE]...
#
# Slurm sends SIGTERM before it pre-empts a job or its time runs out. umbel then saves, and the job
# goes on from there when it is started again. The run's folder must be on a disk that outlives it.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${PROCESSES:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "$head:${PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" \
    -m umbel train "$@" "output=runs/$SLURM_JOB_ID" --resume &
job=$!

# Slurm requeues a pre-empted job by itself, but not one that is out of time.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait $job; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
trap 'wait $job; exit' TERM
wait $job
