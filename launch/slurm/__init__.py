"""Training under SLURM: the sbatch script runs `job`, which runs `node` on each node, which launches each `rank`."""
