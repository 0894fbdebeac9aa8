#!/bin/bash
# Trains on several nodes. With winsum's environment active:
#   sbatch [sbatch options, which override the directives below] train.sbatch [flags of winsum train]
# To use --cpus-per-gpu or --mem-per-cpu, delete the conflicting directive in a copy of this file.
#SBATCH --job-name=winsum --output=winsum-%j.out --nodes=2 --gres=gpu:4 --time=04:00:00
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
# winsum.launch.slurm.job contains the job's logic and requires these directives; see its docstring.
#SBATCH --ntasks-per-node=1 --signal=B:USR1@180 --requeue --open-mode=append
exec python -P -m winsum.launch.slurm.job "$@"
