from tests.support.paths import REPOSITORY_ROOT


def read_directives_and_commands(name):
    lines = (REPOSITORY_ROOT / "launch/slurm" / name).read_text().splitlines()
    return "\n".join(line for line in lines if not line.startswith("# "))


def test_scripts_differ_only_in_node_count():
    """sbatch has no include directive, so both scripts contain all directives."""
    expected = read_directives_and_commands("train.sbatch").replace("--nodes=2", "--nodes=1")
    assert read_directives_and_commands("train_one_node.sbatch") == expected
