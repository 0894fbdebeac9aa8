"""Generate a summary for each row with a teacher model. Rerunning the command resumes and reuses cached replies."""

from collections.abc import Sequence

if not __package__:
    import checkout  # noqa: F401

from winsum.errors import InputError
from winsum.launch.arguments import parse_arguments, run_entry_point
from winsum.launch.batch_inference.settings import LabelSettings
from winsum.settings import build_settings
from winsum.trainer.settings.teacher import TeacherSettings


def main(argv: Sequence[str]) -> None:
    values = parse_arguments("label", __doc__, (LabelSettings, TeacherSettings), argv)
    settings = build_settings(LabelSettings, values)
    teacher_settings = build_settings(TeacherSettings, values)
    if not teacher_settings.teacher:
        raise InputError("--teacher is required: a model name or directory, or the model name at --teacher-url")
    teacher_settings.check_dependencies()
    # Imported after parsing, so that --help and invalid flags do not wait for torch to load.
    from winsum.launch.batch_inference.labelling import run_label_job

    run_label_job(settings, teacher_settings)


if __name__ == "__main__":
    run_entry_point(main)
