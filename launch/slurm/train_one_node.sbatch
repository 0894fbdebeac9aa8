#!/bin/bash
# Equivalent to `sbatch --nodes=1 train.sbatch`; see that file for usage.
#SBATCH --job-name=winsum --output=winsum-%j.out --nodes=1 --gres=gpu:4 --time=04:00:00
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --ntasks-per-node=1 --signal=B:USR1@180 --requeue --open-mode=append
exec python -P -m winsum.launch.slurm.job "$@"
