#!/bin/bash
# sbatch train.sbatch --config config.yaml
#SBATCH --job-name=pl-train
#SBATCH --nodes=2
# One task per GPU, and every task sees all of its node's GPUs.
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Two minutes before the limit, the run saves and requeues itself. The requeued job resumes the same run.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun pl-train fit "$@"
