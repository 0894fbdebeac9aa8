"""The settings of a training run. Each field is a flag and a config file key. Imports no torch."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from winsum.data_tools.settings import DataSettings
from winsum.errors import InputError
from winsum.modeling.settings import ModelSettings
from winsum.settings import (
    Fraction,
    NonNegativeInt,
    PositiveInt,
    Precision,
    Rate,
    Weight,
    build_settings,
    define_setting,
)
from winsum.trainer.settings.teacher import TeacherSettings
from winsum.trainer.settings.tracking import TrackingSettings

PositiveFloat = Annotated[float, Meta(gt=0, le=1e6)]


@dataclass(frozen=True)
class OutputSettings:
    """Output, validation and checkpoints"""

    output_dir: str | None = define_setting(None, "the run directory; by default runs/ followed by the name of --data")
    log_every: PositiveInt = define_setting(50, "steps between metric log entries")
    eval_every: PositiveInt | None = define_setting(None, "steps between validations; by default about ten per run")
    eval_rows: PositiveInt = define_setting(2000, "maximum number of rows per validation")
    tune_search: bool = define_setting(True, "tune the decoding settings on the validation split after training")
    save_every: PositiveInt | None = define_setting(
        None, "steps between checkpoints, in addition to the checkpoint at each validation"
    )
    save_minutes: PositiveFloat = define_setting(10.0, "maximum minutes between checkpoints")
    keep_checkpoints: Annotated[int, Meta(ge=2)] = define_setting(2, "number of checkpoints to retain")


@dataclass(frozen=True)
class ScheduleSettings:
    """Schedule: denoising pretraining, the main stage, then sequence-level (policy gradient) tuning"""

    epochs: PositiveFloat | None = define_setting(None, "epochs of the main stage; the default depends on corpus size")
    max_steps: PositiveInt | None = define_setting(
        None, "total steps, unless --epochs is reached first; --denoise-steps and --sequence-steps then default to 0"
    )
    max_minutes: PositiveFloat | None = define_setting(
        None, "time budget from the first step to the report; all stages are shortened proportionally"
    )
    denoise_steps: NonNegativeInt | None = define_setting(
        None, "steps of reconstructing masked spans of the texts; the default depends on the corpus"
    )
    sequence_steps: NonNegativeInt | None = define_setting(
        None, "policy gradient steps on the ROUGE of sampled summaries; the default depends on the corpus"
    )
    patience: NonNegativeInt = define_setting(
        4, "validations without improvement before early stopping of the main stage; 0 disables early stopping"
    )
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = define_setting(0, "random seed for weights, batches and dropout")

    def __post_init__(self) -> None:
        other_steps = (self.denoise_steps or 0) + (self.sequence_steps or 0)
        if self.max_steps and self.max_steps <= other_steps:
            raise InputError(
                f"--max-steps {self.max_steps} must exceed --denoise-steps + --sequence-steps ({other_steps})"
            )


@dataclass(frozen=True)
class OptimizerSettings:
    """Optimization"""

    batch_size: PositiveInt = define_setting(
        64, "global batch size in examples; 32 for sentence-length summaries, and larger on GPUs"
    )
    batch_tokens: PositiveInt | None = define_setting(None, "padded source tokens per step; overrides --batch-size")
    optimizer: Literal["adamw", "adam"] = define_setting("adamw", "with adam, --weight-decay is an L2 penalty")
    learning_rate: Annotated[float, Meta(gt=0, le=10)] = define_setting(
        3e-3, "peak learning rate; the default scales with the square root of a larger batch size"
    )
    warmup_steps: NonNegativeInt = define_setting(100, "steps of linear learning rate warmup in each stage")
    decay_share: Fraction = define_setting(0.7, "final fraction of each stage with linear learning rate decay")
    beta2: Rate = define_setting(0.98, "Adam's second-moment decay")
    weight_decay: Weight = define_setting(0.1, "weight decay of matrices; biases are exempt")
    clip_norm: Weight = define_setting(1.0, "maximum gradient norm; 0 disables gradient clipping")
    clip_each_tensor: bool = define_setting(False, "clip each parameter's gradient norm separately")
    average_decay: Rate = define_setting(
        0.995, "decay of the exponential moving average (EMA) of the weights, which is validated and saved"
    )
    label_smoothing: Rate = define_setting(0.1, "probability mass distributed uniformly over the vocabulary")
    sampled_softmax: NonNegativeInt = define_setting(
        0, "vocabulary tokens sampled for the softmax in each main-stage step; 0 uses the full softmax"
    )
    word_dropout: Rate = define_setting(0.05, "probability of dropping a source word; 0 for sentence-length summaries")
    subword_dropout: Rate = define_setting(0.1, "probability of splitting a source token into two subword tokens")
    feedback: Fraction = define_setting(
        0.0, "scheduled sampling: probability that a decoder input is the model's previous argmax"
    )


@dataclass(frozen=True)
class InitializationSettings:
    """Weight initialization"""

    init_from: str | None = define_setting(None, "a trained model to fine-tune; it sets the vocabulary and layer sizes")
    vectors: str | None = define_setting(None, "a GloVe, word2vec or fastText text file that initializes the embedding")
    freeze_embeddings: bool = define_setting(False, "do not train the embedding")

    def __post_init__(self) -> None:
        if self.init_from and self.vectors:
            raise InputError(
                f"--init-from {self.init_from} and --vectors {self.vectors} both initialize the embedding; set only one"
            )
        if self.vectors and not Path(self.vectors).is_file():
            raise InputError(f"--vectors {self.vectors}: no such file")
        if self.freeze_embeddings and not (self.vectors or self.init_from):
            raise InputError("--freeze-embeddings requires --vectors FILE or --init-from MODEL")


@dataclass(frozen=True)
class HardwareSettings:
    """Hardware"""

    precision: Precision = define_setting("auto", "compute precision; the master weights stay fp32")
    accumulation: Annotated[int, Meta(ge=1, le=4096)] = define_setting(
        1, "gradient accumulation: micro-batches per rank and step, to reduce memory use"
    )
    deepspeed: str | None = define_setting(None, "a DeepSpeed config file, such as ds_config.json")
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = define_setting(
        None, "CPU threads per rank; by default the core count divided by the local rank count"
    )
    cuda_graphs: bool | None = define_setting(
        None, "replay each step from a CUDA graph; enabled by default on a GPU if replay matches eager execution"
    )
    backend: Literal["auto", "triton", "torch"] = define_setting(
        "auto", "kernels for the model's operators; auto is triton on a GPU, for each operator that supports the model"
    )


@dataclass(frozen=True)
class RunSettings:
    data: DataSettings
    output: OutputSettings
    model: ModelSettings
    schedule: ScheduleSettings
    optimizer: OptimizerSettings
    start: InitializationSettings
    hardware: HardwareSettings
    tracking: TrackingSettings
    teacher: TeacherSettings
    explicit_names: frozenset[str] = frozenset()  # settings that came from a flag, a config file or a keyword

    def __post_init__(self) -> None:
        if self.teacher.teacher and self.data.teacher_labels:
            raise InputError(
                f"--teacher {self.teacher.teacher} and --teacher-labels {self.data.teacher_labels} both supply "
                "pseudo-labels; set only one"
            )

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "RunSettings":
        groups: list[Any] = [build_settings(group, values) for group in GROUPS]
        return dataclasses.replace(cls(*groups), explicit_names=frozenset(values))

    def with_defaults(self, defaults: Mapping[str, Any]) -> "RunSettings":
        """Returns a copy with `defaults` applied to the settings that are not in `explicit_names`."""
        values = self.to_flat_dict()
        values |= {
            name: value for name, value in defaults.items() if name in values and name not in self.explicit_names
        }
        return dataclasses.replace(RunSettings.from_values(values), explicit_names=self.explicit_names)

    def to_flat_dict(self) -> dict[str, Any]:
        groups = (getattr(self, field.name) for field in dataclasses.fields(self)[: len(GROUPS)])
        return {name: value for group in groups for name, value in dataclasses.asdict(group).items()}

    @property
    def output_directory(self) -> Path:
        data_path = self.data.data or self.data.unlabelled or self.data.teacher_labels or "synthetic"
        template = self.output.output_dir or f"runs/{Path(data_path).resolve().name.split('.')[0]}"
        return Path(template.replace("{run}", os.environ.get("WANDB_RUN_ID", "run"))).expanduser()


GROUPS: list[Any] = [field.type for field in dataclasses.fields(RunSettings)[:-1]]
