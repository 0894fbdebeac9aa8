import pytest

from winsum.errors import InputError
from winsum.trainer.settings.teacher import TeacherSettings


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"teacher_url": "http://localhost/v1"}, "requires --teacher"),
        ({"teacher": "a", "teacher_url": "http://me:secret@localhost/v1"}, "no password"),
        ({"teacher": "a", "teacher_url": "localhost:8000"}, "must be an HTTP"),
        ({"teacher": "a", "teacher_prompt": "Summarize"}, "must contain {text}"),
    ],
)
def test_invalid_teacher_settings_are_rejected(values, expected_message):
    with pytest.raises(InputError, match=expected_message):
        TeacherSettings(**values)
