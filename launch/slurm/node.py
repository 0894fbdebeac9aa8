"""The srun task of one node. It execs `accelerate launch` for the node's ranks."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from winsum.errors import InputError
from winsum.launch.arguments import run_entry_point
from winsum.launch.slurm.job import get_node_gpu_count

# An explicit config keeps Accelerate from loading the user's default config. multi_gpu.yaml also launches CPU ranks.
_ACCELERATE_CONFIG = Path(__file__).parents[1] / "accelerate" / "multi_gpu.yaml"


def main(argv: Sequence[str]) -> None:
    rank_count_argument, port, *flags = argv
    ranks_per_node = int(rank_count_argument)
    node_count = int(os.environ["SLURM_JOB_NUM_NODES"])
    world_size = node_count * ranks_per_node
    gpu_count = get_node_gpu_count()
    if 0 < gpu_count < ranks_per_node:
        raise InputError(
            f"{os.environ['SLURMD_NODENAME']} has {gpu_count} of the {ranks_per_node} GPUs that its ranks require; "
            f"pass --gres=gpu:{ranks_per_node} to sbatch"
        )
    launcher_arguments = [
        "-m",
        "accelerate.commands.launch",
        f"--config_file={_ACCELERATE_CONFIG}",
        f"--num_machines={node_count}",
        f"--num_processes={world_size}",
        f"--machine_rank={os.environ['SLURM_NODEID']}",
        # The address of the first node, where srun runs. Node names may not resolve, and PrivateData can hide NodeAddr.
        f"--main_process_ip={os.environ['SLURM_LAUNCH_NODE_IPADDR']}",
        f"--main_process_port={port}",
    ]
    # A single rank needs neither a launcher nor DDP.
    arguments = [*(launcher_arguments if world_size > 1 else []), "-m", "winsum.launch.slurm.rank", *flags]
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    run_entry_point(main)
