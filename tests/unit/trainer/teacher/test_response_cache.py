import pytest

from winsum.trainer.settings.teacher import TeacherSettings
from winsum.trainer.teacher.prompts import Prompt
from winsum.trainer.teacher.response_cache import compute_cache_key

PAIRS = [('It\'s "stale"\n', "Café"), ("b", "c")]


@pytest.mark.parametrize(
    ("is_chat", "teacher_steps", "fine_tuning_pairs", "expected_key"),
    [
        (True, None, [], "366400f8e7a43f5e"),
        (False, None, PAIRS, "dd668a0118a51a33"),
        (False, 7, PAIRS, "16531152577eb6b8"),
        (False, 0, [], "3af1b4b6b3829a2a"),
    ],
)
def test_cache_key_matches_earlier_releases(is_chat, teacher_steps, fine_tuning_pairs, expected_key):
    settings = TeacherSettings(teacher="org/model", teacher_steps=teacher_steps)
    prompt = Prompt.from_settings(settings, PAIRS, is_chat)
    assert compute_cache_key(settings, prompt, fine_tuning_pairs) == expected_key
