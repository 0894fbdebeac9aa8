"""The job scripts under real SLURM."""

import copy
import functools
import json
import re
import shutil
import sys

import pytest

from tests.support.paths import REPOSITORY_ROOT
from tests.support.polling import wait_until
from tests.support.processes import run_command
from tests.support.slurm_cluster import USER, start_cluster
from tests.support.training import write_pairs
from winsum.data_tools.corpus.synthetic import generate_reviews

pytestmark = pytest.mark.slurm

TWO_NODE_SCRIPT = REPOSITORY_ROOT / "launch/slurm/train.sbatch"
ONE_NODE_SCRIPT = REPOSITORY_ROOT / "launch/slurm/train_one_node.sbatch"
MODEL_FLAGS = "--hidden-size 16 --embedding-size 16 --batch-size 16 --threads 1 --precision fp32"
LOGGING_FLAGS = "--log-every 1 --tune-search false --wandb-mode disabled"
NAME_WITH_SHELL_CHARACTERS = """it's a "run" of $HOME *"""
TERMINAL_STATES = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED")
TWO_NETWORKS_SCRIPT = """
hostname localhost
unset GLOO_SOCKET_IFNAME
export WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 MASTER_PORT=29500 PATH="$PATH:/usr/sbin"
touch second_network
unshare --net=second_network ip link set lo up
run_on_second() { nsenter --net=second_network "$@"; }
ip link set lo up
ip link add name first type veth peer name second netns "$PWD/second_network"
ip address add 10.0.0.1/24 dev first
ip link set first up
run_on_second ip address add 10.0.0.2/24 dev second
run_on_second ip link set second up
RANK=0 MASTER_ADDR=127.0.0.1 "$PYTHON" rank.py &
RANK=1 MASTER_ADDR=10.0.0.1 run_on_second "$PYTHON" rank.py
wait $!
"""
wait_for_slurm = functools.partial(wait_until, timeout=150, interval=0.5)


class Job:
    """Trains until `limit_remaining_steps` lowers max_steps, so that no test depends on the machine's speed."""

    def __init__(self, cluster, directory, script, *options, flags=(), **run_options):
        self.cluster = cluster
        self.directory = directory
        self.output_directory = directory / NAME_WITH_SHELL_CHARACTERS
        self._set_max_steps(1_000_000)
        flags = [
            *MODEL_FLAGS.split(),
            *LOGGING_FLAGS.split(),
            "--config",
            "max_steps.yaml",
            "--output-dir",
            NAME_WITH_SHELL_CHARACTERS,
            *flags,
        ]
        self.id = cluster.run_command("sbatch", "--parsable", *options, script, *flags, cwd=directory, **run_options)
        self._log_name = self.id

    def get_array_task(self, task_id):
        task = copy.copy(self)
        task.id = f"{self.id}_{task_id}"
        task.output_directory = self.output_directory / f"task-{task_id}"
        wait_for_slurm(
            lambda: task.get_state() != "PENDING", self.read_log
        )  # a pending array task has no separate JobID
        task._log_name = self.cluster.get_job_field(task.id, "JobID")
        return task

    def _set_max_steps(self, steps):
        self.max_steps = steps
        (self.directory / "max_steps.yaml").write_text(f"max_steps: {steps}\n")

    def read_log(self):
        return "".join(path.read_text() for path in self.directory.glob(f"winsum-{self._log_name}.out"))

    def read_logged_steps(self):
        lines = "".join(path.read_text() for path in self.output_directory.glob("metrics.jsonl")).split("\n")[:-1]
        return [line["step"] for line in map(json.loads, lines) if "train/loss" in line]

    def get_state(self):
        return self.cluster.get_job_field(self.id, "State")

    def get_restart_count(self):
        return int(self.cluster.get_job_field(self.id, "RestartCnt"))

    def update_setting(self, setting):
        self.cluster.run_command("scontrol", "update", f"JobId={self.id}", setting)

    def wait_until(self, condition):
        wait_for_slurm(lambda: condition() or self.get_state() in TERMINAL_STATES, self.read_log)
        assert condition(), f"{self.get_state()}:\n{self.read_log()}"

    def wait_for_training(self):
        self.wait_until(lambda: len(self.read_logged_steps()) >= 5)

    def wait_for_state(self, state):
        self.wait_until(lambda: self.get_state() == state)

    def get_checkpoint_step(self):
        """Returns the last trained step, and asserts that it has a checkpoint."""
        step = self.read_logged_steps()[-1]
        assert (self.output_directory / "checkpoints" / f"step-{step:08d}").is_dir(), self.read_log()
        return step

    def limit_remaining_steps(self):
        self._set_max_steps(self.get_checkpoint_step() + 10)

    def assert_resumes_and_completes(self):
        self.wait_for_state("COMPLETED")
        assert re.findall(r"Resuming from step ([\d,]+)\.", self.read_log()) == [f"{self.max_steps - 10:,}"]
        assert self.read_logged_steps() == list(range(1, self.max_steps + 1))
        assert json.loads((self.output_directory / "report.json").read_text())["training"]["steps"] == self.max_steps
        assert self.get_restart_count() == 1
        assert not list(self.directory.glob(f".winsum-{self.id}-*"))


@pytest.fixture(scope="module")
def started_cluster(isolated_environment):
    with start_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(started_cluster):
    yield started_cluster
    for user in ("root", USER):
        started_cluster.run_command("scancel", f"--user={user}")


def test_unprivileged_two_node_job_requeues_at_time_limit_and_resumes(cluster):
    """PrivateData hides the nodes from the user, and the partition is hidden."""
    home = cluster.directory / "home"
    home.mkdir()
    shutil.chown(home, USER)
    script = shutil.copy(TWO_NODE_SCRIPT, home)
    variables = dict.fromkeys(("HOME", "WINSUM_CACHE", "HF_HOME"), str(home))
    assert "NodeAddr" not in cluster.run_command("sh", "-c", "scontrol show node node1 || true", unprivileged=True)
    job = Job(
        cluster,
        home,
        script,
        "--gres=gpu:1",
        "--partition=hidden",
        "--cpus-per-task=1",
        unprivileged=True,
        **variables,
    )
    job.wait_for_training()
    job.update_setting("TimeLimit=3")  # the remaining time is now below the 180 s of --signal
    job.wait_for_state("PENDING")
    job.update_setting("TimeLimit=60")
    job.limit_remaining_steps()
    job.assert_resumes_and_completes()
    assert job.read_log().count("Nodes: 2; cores per node: 1; ranks per node: 1") == 2
    assert job.read_log().count("on 2 cpu ranks DDP") == 2
    assert "too few cores" in job.read_log()
    assert (job.output_directory / "report.json").owner() == USER


def test_ranks_connect_across_nodes_whose_host_names_resolve_to_loopback(tmp_path):
    """Two network namespaces act as the nodes. The first reaches MASTER_ADDR over loopback, as through its name."""
    (tmp_path / "rank.py").write_text(
        "import os\n"
        "from winsum.launch.arguments import run_entry_point\n"
        "from winsum.trainer.distributed.context import DistributedContext\n"
        "run_entry_point(lambda _: print(DistributedContext().all_gather(os.getenv('GLOO_SOCKET_IFNAME'))))\n"
    )
    command = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-ec"]
    output = run_command([*command, TWO_NETWORKS_SCRIPT], preload=False, cwd=tmp_path, PYTHON=sys.executable)
    assert output.count("['first', 'second']") == 2


def test_array_task_requeues_only_itself(cluster, tmp_path):
    options = ["--array=1-2", "--gres=gpu:1", "--nodelist=node1", "--cpus-per-gpu=2", "--mem-per-cpu=1G"]
    script = tmp_path / "copy.sbatch"  # the documented way to use --cpus-per-gpu and --mem-per-cpu
    script.write_text(re.sub(r"#SBATCH --(cpus-per-task|mem)=.*\n", "", ONE_NODE_SCRIPT.read_text()))
    array = Job(cluster, tmp_path, script, *options, flags=["--seed={task}"])
    tasks = [array.get_array_task(task_id) for task_id in (1, 2)]
    first_task, last_task = tasks
    assert cluster.get_job_field(last_task.id, "JobID") == array.id  # requeueing by this id would requeue both tasks
    for task_id, task in enumerate(tasks, 1):
        task.wait_for_training()
        assert f"\nseed: {task_id}\n" in (task.output_directory / "resolved_config.yaml").read_text()
        assert (
            f"Job {task.id}. Nodes: 1; cores per node: 2;" in task.read_log() and "too few cores" not in task.read_log()
        )
    assert len({re.search(r"port: \d+", task.read_log())[0] for task in tasks}) == 2
    cluster.run_command("scancel", "--batch", "--signal=USR1", last_task.id)
    last_task.wait_for_state("PENDING")
    last_task.limit_remaining_steps()
    assert (first_task.get_state(), first_task.get_restart_count()) == (
        "RUNNING",
        0,
    ) and "Stopped" not in first_task.read_log()
    cluster.run_command("scancel", first_task.id)
    last_task.assert_resumes_and_completes()


def test_job_fails_on_all_nodes_if_one_lacks_cuda(cluster, tmp_path):
    prolog = tmp_path / "prolog.sh"
    prolog.write_text('#!/bin/sh\nif [ "$SLURM_NODEID" = 1 ]; then echo export CUDA_VISIBLE_DEVICES=99; fi\n')
    prolog.chmod(0o755)
    job = Job(cluster, tmp_path, TWO_NODE_SCRIPT, "--gres=gpu:1", SLURM_TASK_PROLOG=str(prolog))
    job.wait_for_state("FAILED")
    assert job.read_log().count("rank 1 on node2: GPUs were allocated") == 2
    assert not job.output_directory.exists()


def test_long_validation_requeues_unless_it_exceeds_a_whole_time_limit(cluster, tmp_path):
    pairs = generate_reviews(60_000)
    write_pairs(tmp_path / "data/train.jsonl", pairs[:100])
    write_pairs(tmp_path / "data/test.jsonl", pairs[100:110])
    write_pairs(tmp_path / "data/validation.jsonl", pairs[110:])
    flags = ["--data=data", "--eval-rows=60000", "--eval-every=5", "--hidden-size=512"]
    job = Job(cluster, tmp_path, ONE_NODE_SCRIPT, "--gres=gpu:1", flags=flags)
    job.wait_for_training()
    job.update_setting("TimeLimit=3")
    job.wait_for_state("PENDING")
    assert job.get_checkpoint_step() == 5
    job.wait_for_state("FAILED")  # the time limit still triggers the warning at once
    assert job.read_log().count("Stopped and saved at step 5.") == 2
    assert "validation loss" not in job.read_log()
    assert "raise --time" in job.read_log()
    assert job.get_restart_count() == 1


def test_host_gpus_are_hidden_from_jobs(cluster):
    assert (
        cluster.run_command(
            "srun", "--gres=gpu:2", "sh", "-c", 'echo "$SLURM_GPUS_ON_NODE:${CUDA_VISIBLE_DEVICES-unset}"'
        )
        == "2:"
    )


@pytest.mark.parametrize(("partition", "gpu_count"), [("requeued", 1), ("cancelled_after_grace", 2)])
def test_preempted_job_saves_checkpoint_and_resumes(cluster, tmp_path, partition, gpu_count):
    job = Job(cluster, tmp_path, ONE_NODE_SCRIPT, f"--partition={partition}", f"--gres=gpu:{gpu_count}")
    job.wait_for_training()
    cluster.run_command("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    job.wait_for_state("PENDING")
    job.limit_remaining_steps()
    job.assert_resumes_and_completes()
    assert f"on {gpu_count} cpu rank" in job.read_log()


def test_cancelled_job_saves_checkpoint_and_is_not_requeued(cluster, tmp_path):
    job = Job(cluster, tmp_path, ONE_NODE_SCRIPT, "--gres=none", "--cpus-per-task=16", "--mem=8G")
    job.wait_for_training()
    cluster.run_command("scancel", job.id)
    job.wait_for_state("CANCELLED")
    assert f"Stopped and saved at step {job.get_checkpoint_step():,}." in job.read_log()
    assert "on 2 cpu ranks DDP" in job.read_log()
    assert job.get_restart_count() == 0


@pytest.mark.parametrize(
    ("flags", "ranks", "message"),
    [
        (["--data", "no such file.csv"], "", "no such file.csv"),
        ([], "2", "has 1 of the 2 GPUs"),
        ([], "many", "WINSUM_RANKS_PER_NODE must be"),
    ],
)
def test_failed_job_is_not_requeued_after_warning_signal(cluster, tmp_path, flags, ranks, message):
    job = Job(cluster, tmp_path, ONE_NODE_SCRIPT, "--gres=gpu:1", flags=flags, WINSUM_RANKS_PER_NODE=ranks)
    if flags:  # only this failure occurs late enough to follow SIGUSR1
        job.wait_until(lambda: "port:" in job.read_log())
        cluster.run_command("scancel", "--batch", "--signal=USR1", job.id)
    job.wait_for_state("FAILED")
    assert message in job.read_log()
    assert job.get_restart_count() == 0
