#!/bin/bash
# sbatch train.sbatch --config config.yaml
#SBATCH --job-name=pl-train
#SBATCH --nodes=2
# One task for each GPU, and every task sees all of its node's GPUs.
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Two minutes before the limit, the run saves and requeues itself. It then finds its own directory.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun pl-train fit "$@"
