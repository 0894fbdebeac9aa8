"""A real two-node SLURM cluster on this machine, in separate network, PID and mount namespaces."""

import contextlib
import os
import pwd
import shlex
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.paths import REPOSITORY_ROOT
from tests.support.polling import wait_until

NODES = ("node1", "node2")
GPUS_PER_NODE = 4
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter", "setpriv", "mount")
USER = "nobody"
REQUIREMENTS = "root, and: apt-get install --no-install-recommends slurm-wlm munge iproute2 util-linux"

CONFIG = """\
ClusterName=winsum
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmctldPidFile={directory}/slurmctld.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdSpoolDir={directory}/spool-%n
SlurmdPidFile={directory}/%n.pid
SlurmdLogFile={directory}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
PrivateData=jobs,nodes
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=DEFAULT CPUs=16 RealMemory=65536 Gres=gpu:{gpus}
NodeName=node1 NodeHostname={host} NodeAddr=127.0.0.1 Port=7001
NodeName=node2 NodeHostname={host} NodeAddr=127.0.0.1 Port=7002
PartitionName=DEFAULT Nodes=ALL PriorityTier=1
PartitionName=requeued Default=YES PreemptMode=REQUEUE
PartitionName=cancelled_after_grace PreemptMode=CANCEL GraceTime=60
PartitionName=hidden Hidden=YES
PartitionName=urgent PriorityTier=2 PreemptMode=OFF
"""

# getaddrinfo's AI_ADDRCONFIG requires an IPv4 address other than 127.0.0.1. The script exits when stdin closes.
DAEMON_SCRIPT = f"""
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" --pid-file="$PWD/munge.pid" \\
    --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld -D &
for node in {" ".join(NODES)}; do slurmd -D -N "$node" & done
echo started
read -r
"""


class Cluster:
    def __init__(self, directory: Path, process_id: int, environment: dict[str, str]) -> None:
        self.directory = directory
        self._environment = environment
        self._nsenter_prefix = ["nsenter", f"--net=/proc/{process_id}/ns/net"]

    def run_command(self, *command, cwd=None, unprivileged=False, **variables) -> str:
        setpriv_prefix = ["setpriv", f"--reuid={USER}", f"--regid={pwd.getpwnam(USER).pw_gid}", "--clear-groups"]
        result = subprocess.run(
            [*self._nsenter_prefix, *(setpriv_prefix if unprivileged else []), *map(str, command)],
            env=self._environment | variables,
            cwd=cwd or self.directory,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert result.returncode == 0, f"{command}: {result.stderr}"
        return result.stdout.strip()

    def get_job_field(self, job_id: str, name: str) -> str:
        return self.run_command("squeue", "--noheader", "--states=all", f"--jobs={job_id}", f"--Format={name}")


@contextlib.contextmanager
def start_cluster():
    """Does not use pytest's temporary directories, which an unprivileged user cannot access."""
    with tempfile.TemporaryDirectory(prefix="winsum-slurm-") as directory:
        os.chmod(directory, 0o755)
        with _start_daemons(Path(directory)) as cluster:
            yield cluster


@contextlib.contextmanager
def _start_daemons(directory: Path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    missing = [name for name in PROGRAMS if not shutil.which(name, path=path)] + ["root"] * (os.geteuid() != 0)
    if missing:
        raise RuntimeError(f"missing {', '.join(missing)}; the SLURM tests need {REQUIREMENTS}")
    _write_config(directory)
    # Exclude the variables of any SLURM installation on this machine.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("SLURM", "SBATCH", "SQUEUE"))}
    environment = inherited | {"PATH": path, "SLURM_CONF": str(directory / "slurm.conf")}
    # The network namespace isolates slurmctld, which listens on all interfaces. The PID namespace terminates all
    # daemons and jobs when the script exits, even if pytest is killed.
    command = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-c"]
    command.append(_build_mount_script() + DAEMON_SCRIPT)
    log = directory / "daemons.log"
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, cwd=directory, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors
        ) as daemons,
    ):
        if daemons.stdout.readline() != b"started\n":
            raise RuntimeError(f"the cluster did not start; it needs namespaces, {REQUIREMENTS}\n{log.read_text()}")
        cluster = Cluster(directory, daemons.pid, environment)
        wait_until(
            lambda: set(cluster.run_command("sinfo", "--noheader", "--format=%T").split()) == {"idle"},
            log.read_text,
            interval=0.5,
        )
        yield cluster


def _build_mount_script() -> str:
    """Returns bind mounts that let USER read Python and the checkout under a private directory, such as /root.

    In the cluster's mount namespace only, that directory is replaced with one that contains just those paths.
    """
    paths = [Path(sys.base_prefix), Path(sys.prefix), REPOSITORY_ROOT]
    required_paths = sorted({*paths, *(path.resolve() for path in paths)})  # pyenv's prefix can be a symbolic link
    private_parents = {
        path: [parent for parent in path.parents if not parent.stat().st_mode & stat.S_IXOTH] for path in required_paths
    }
    commands = []
    for index, private_root in enumerate({parents[-1] for parents in private_parents.values() if parents}):
        staging_directory = Path(f"staging_directory{index}")
        for path in (path for path in required_paths if private_root in path.parents):
            mount_point = staging_directory / path.relative_to(private_root)
            commands += [["mkdir", "-p", mount_point], ["mount", "--bind", path, mount_point]]
        commands.append(["mount", "--rbind", staging_directory, private_root])
    return "set -e\numask 022\n" + "".join(shlex.join(map(str, command)) + "\n" for command in commands)


def _write_config(directory: Path) -> None:
    host = socket.gethostname().split(".")[0]
    (directory / "slurm.conf").write_text(CONFIG.format(directory=directory, host=host, gpus=GPUS_PER_NODE))
    (directory / "munge.key").touch(mode=0o600)
    (directory / "munge.key").write_bytes(os.urandom(128))
    # Copies of /dev/null act as GPU devices, so that SLURM allocates them. The inherited, empty
    # CUDA_VISIBLE_DEVICES selects CPU ranks.
    for index in range(GPUS_PER_NODE):
        os.mknod(directory / f"gpu{index}", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
    # Without no_gpu_env, SLURM sets CUDA_VISIBLE_DEVICES, which exposes this machine's real GPUs to the jobs.
    (directory / "gres.conf").write_text(f"Name=gpu File={directory}/gpu[0-{GPUS_PER_NODE - 1}] Flags=no_gpu_env\n")
