import pytest

from winsum.launch.arguments import PRESET_DIRECTORY, parse_arguments
from winsum.trainer.settings import GROUPS, RunSettings


def parse_run_settings(*argv):
    return RunSettings.from_values(parse_arguments("train", "", GROUPS, argv))


def test_flags_override_config_file(tmp_path):
    config_file = tmp_path / "config.yaml"
    config_file.write_text("hidden-size: 8\ndropout: 0.1\nlearning_rate: 1e-4\ntie_embeddings: true\n")
    settings = parse_run_settings("--config", str(config_file), "--dropout", "0", "--tie_embeddings=False")
    assert (settings.model.hidden_size, settings.model.dropout, settings.model.tie_embeddings) == (8, 0, False)
    assert settings.optimizer.learning_rate == 1e-4


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESET_DIRECTORY.glob("*.yaml")))
def test_preset_is_valid(preset):
    assert len(parse_run_settings("--config", preset, "--vectors", __file__).explicit_names) > 1
