import os
import re
import shutil

import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, settings

from tests.support.fork_server import enable_fork_server
from tests.support.paths import REPOSITORY_ROOT

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """CUDA reads CUDA_VISIBLE_DEVICES once per process, so GPUs are visible to all tests of a session or to none."""
    if not re.fullmatch(r"gpu( and .*)?", config.option.markexpr.strip()):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="requires a CUDA device and `-m gpu`"))


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Disables network access in libraries, redirects their caches, and limits each process to one thread."""
    cache_directory = tmp_path_factory.mktemp("home")
    for name in ("WINSUM_CACHE", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "HF_HOME"):
        os.environ[name] = str(cache_directory / name.lower())
    os.environ.update(
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        HF_HUB_OFFLINE="1",
        HF_HUB_ETAG_TIMEOUT="10",  # the default; a very large inherited value overflows the HTTP client's poll timeout
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="lo",
        PYTHONPATH=os.pathsep.join(filter(None, [str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH")])),
    )
    torch.set_num_threads(1)
    enable_fork_server()


@pytest.fixture
def isolated_wandb(monkeypatch, tmp_path):
    """Hides the developer's W&B settings and API key from the test."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


@pytest.fixture(scope="session")
def build_once(tmp_path_factory, isolated_environment):
    """`build_once(name, build)` calls `build(directory)` in only one xdist worker and returns the shared directory."""
    session_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        session_directory = session_directory.parent

    def get_or_build_directory(name, build):
        directory = session_directory / f"shared-{name}"
        completion_marker = session_directory / f"shared-{name}.complete"
        with FileLock(session_directory / f"shared-{name}.lock"):
            if not completion_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                build(directory)
                completion_marker.touch()
        return directory

    return get_or_build_directory


@pytest.fixture(scope="session")
def model_dir(build_once):
    """The directory of a tiny model trained on the synthetic reviews. Tests must not modify it."""
    import winsum

    def train_model(output_directory):
        winsum.train(
            output_dir=output_directory,
            max_steps=300,
            hidden_size=32,
            embedding_size=32,
            batch_size=32,
            learning_rate=0.01,
            dropout=0.0,
            wandb_mode="disabled",
            precision="fp32",
            threads=1,
        )

    return build_once("tiny-model", train_model) / "model"
