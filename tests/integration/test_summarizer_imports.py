"""Loading a model in a new interpreter."""

import shutil
import sys

from tests.support.processes import run_command
from winsum import Summarizer
from winsum.data_tools.corpus.synthetic import generate_reviews


def test_repository_id_loads_from_hub_cache(model_dir, tmp_path):
    text = generate_reviews(40, seed=9)[0][0]
    repository = tmp_path / "models--someone--titles"
    commit_hash = "0" * 40
    shutil.copytree(model_dir, repository / "snapshots" / commit_hash)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit_hash)
    script = f"import winsum; print(winsum.Summarizer.from_pretrained('someone/titles').summarize({text!r}))"
    expected = Summarizer.from_pretrained(model_dir, precision="fp32").summarize(text)
    assert expected in run_command([sys.executable, "-c", script], HF_HUB_CACHE=str(tmp_path))


def test_inference_imports_no_training_library(model_dir):
    script = f"""
import sys, winsum
winsum.Summarizer.from_pretrained({str(model_dir)!r}).summarize("text")
print(sorted({{"accelerate", "deepspeed", "datasets", "wandb", "pyarrow", "nltk"}} & set(sys.modules)))"""
    assert run_command([sys.executable, "-c", script], preload=False).strip() == "[]"
