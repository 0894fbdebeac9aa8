"""Runs eole through its command line, in a separate virtual environment, with its fastest settings."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from benchmarks.timing import Throughput, run_command
from winsum.console import write_stderr

VERSION = "0.6.4"
TORCH_REQUIREMENT = "torch==2.13.0"
SPECIAL_TOKEN_COUNT = 4  # eole adds its own unknown, padding, start and end tokens
LOG_LINE_PATTERN = re.compile(r"Step .*sents: +(\d+); bsz: +(\d+)/ *\d+/ *\d+; +(\d+)/ *(\d+) tok/s")

TokenIds = Sequence[int]


def install_eole(environment: Path) -> Path:
    """Returns the path of the eole executable, and installs it on the first call."""
    completion_marker = environment / f"eole-{VERSION}-installed"
    if not completion_marker.exists():
        write_stderr(f"Installing eole {VERSION} in {environment}")
        run_command(sys.executable, "-m", "venv", environment)
        pip = (environment / "bin" / "python", "-m", "pip", "install", TORCH_REQUIREMENT)
        run_command(*pip)
        run_command(*pip, f"eole=={VERSION}", "aiohttp")  # eole imports aiohttp without declaring it
        completion_marker.touch()
    return environment / "bin" / "eole"


def write_token_ids(path: Path, rows: Iterable[TokenIds]) -> Path:
    """Writes token ids as words, so that eole spends no time on tokenization."""
    path.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    return path


def select_representative_batches(
    pairs: Iterable[tuple[TokenIds, TokenIds]], batch_size: int, batch_count: int
) -> list[tuple[TokenIds, TokenIds]]:
    """The examples of `batch_count` batches, evenly spaced in the corpus sorted by length.

    The mean length of a few dozen random length-bucketed batches differs from the corpus mean by about 10%, which
    biases the throughput. These batches have the length distribution of the corpus, and minimal padding.
    """
    # eole drops duplicate sources from a batch, which would shift every later batch.
    unique_pairs = {tuple(source): (source, target) for source, target in pairs if source and target}
    sorted_pairs = sorted(unique_pairs.values(), key=lambda pair: (len(pair[0]), len(pair[1])))
    available_count = len(sorted_pairs) // batch_size
    if batch_count > available_count:
        raise SystemExit(f"The training split fills {available_count} batches, fewer than --steps {batch_count}.")
    starts = [int((index + 0.5) * available_count / batch_count) * batch_size for index in range(batch_count)]
    return [pair for start in starts for pair in sorted_pairs[start : start + batch_size]]


class Eole:
    """Trains and decodes in `directory`, with the sizes in `shapes`. Times `step_count` batches of `pairs`."""

    def __init__(
        self,
        executable: Path,
        directory: Path,
        shapes: Mapping[str, Any],
        pairs: Iterable[tuple[TokenIds, TokenIds]],
        step_count: int,
    ) -> None:
        self.executable = executable
        self.directory = directory
        self.shapes = shapes
        self.step_count = step_count
        directory.mkdir()
        sources, targets = zip(*select_representative_batches(pairs, shapes["batch_size"], step_count), strict=True)
        write_token_ids(directory / "train.src", sources)
        write_token_ids(directory / "train.tgt", targets)
        # The first ids are special tokens in both systems, so their output layers have the same size.
        write_token_ids(
            directory / "vocabulary", ([token_id] for token_id in range(SPECIAL_TOKEN_COUNT, shapes["vocab_size"]))
        )

    def time_training(self, precision: str, autocast: bool = True) -> Throughput:
        """Trains for two epochs. The first fills oneDNN's caches for every shape; the second is timed."""
        reports = LOG_LINE_PATTERN.findall(self.train_model(precision, 2 * self.step_count, autocast))
        examples, source_tokens, source_rate, target_rate = map(int, reports[-1])
        # eole prints its time in whole seconds; its token counts and rates have more digits.
        elapsed_seconds = source_tokens * self.step_count / source_rate
        return Throughput(examples / elapsed_seconds, source_rate + target_rate)

    def train_model(self, precision: str, step_count: int, autocast: bool = True) -> str:
        """Saves a model in `directory` and returns the log. Without `autocast`, the weights are in `precision` too."""
        hidden_size = 2 * self.shapes["hidden_size"]  # eole counts both directions
        config = {
            "data": {"corpus": {"path_src": f"{self.directory}/train.src", "path_tgt": f"{self.directory}/train.tgt"}},
            "src_vocab": f"{self.directory}/vocabulary",
            "src_vocab_size": self.shapes["vocab_size"],
            "share_vocab": True,
            "overwrite": True,
            "seed": 1,
            "report_every": self.step_count,
            "model": {
                "architecture": "custom",  # "rnn" silently makes the encoder one-directional
                "layers": 1,
                "hidden_size": hidden_size,
                "input_feed": 1,
                "share_embeddings": True,
                "position_encoding_type": None,
                "embeddings": {"word_vec_size": self.shapes["embedding_size"], "position_encoding_type": None},
                "encoder": {"encoder_type": "brnn"},
                "decoder": {"decoder_type": "rnn", "global_attention": "general"},
            },
            "training": {
                "model_path": f"{self.directory}/model",
                "train_steps": step_count,
                "keep_checkpoint": 1,
                "batch_type": "sents",
                "batch_size": self.shapes["batch_size"],
                "bucket_size": self.shapes["batch_size"] * self.step_count,
                "num_workers": 0,  # a loader process would compete for the cores
                "optim": "adam",
                "learning_rate": 1e-3,
                "normalization": "tokens",
                "dropout": [self.shapes["dropout"]],
                "compute_dtype": precision,
                "use_amp": autocast,
                "log_attention_entropy": False,  # enabled by default; winsum does not compute it
            },
        }
        return self._run_subcommand("train", config)

    def decode_file(self, source: Path, precision: str, batch_size: int, beam_size: int, length: int) -> None:
        output = self.directory / "predictions"
        config = {
            "model_path": f"{self.directory}/model",
            "src": str(source),
            "output": str(output),
            "compute_dtype": precision,
            "batch_type": "sents",
            "batch_size": batch_size,
            "beam_size": beam_size,
            "min_length": length,
            "max_length": length,
            "max_length_ratio": 0,  # otherwise the limit depends on the source length
        }
        self._run_subcommand("predict", config)
        if (lengths := {len(line.split()) for line in output.read_text().splitlines()}) != {length}:
            raise SystemExit(f"eole wrote outputs of {sorted(lengths)} tokens; expected {length}.")

    def _run_subcommand(self, command: str, config: Mapping[str, Any]) -> str:
        path = self.directory / f"{command}.yaml"
        path.write_text(yaml.safe_dump(config))
        return run_command(self.executable, command, "-config", path)
