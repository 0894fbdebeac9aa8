import pytest

from winsum.trainer.teacher.restoration import UNKNOWN_MARKER, restore_characters
from winsum.trainer.teacher.schema import UNKNOWN_CHARACTERS, Reply


@pytest.mark.parametrize(
    ("text", "summary", "expected_summary"),
    [
        ("In São Paulo, ¥500 is little.", "S?o Paulo, ?500", "São Paulo, ¥500"),
        ("In São Paulo, ¥500 is little.", "So Paulo, 500", "São Paulo, ¥500"),
        ("So we left São Paulo.", "So we left So Paulo", "So we left São Paulo"),
        ("Łódź has a tram.", "?ód?'s tram", "Łódź's tram"),
        ("We saw 東京 today.", "We saw ?", "We saw 東京"),
        ("Great😀 coffee", "Great coffee", "Great coffee"),
        ("From São Paulo.", "So good", None),
        ("Either Győr or Gyűr.", "Gy?r", None),
        ("Plain text", "Invented ?", None),
    ],
)
def test_damaged_word_is_restored_or_the_summary_is_dropped(text, summary, expected_summary):
    reply = restore_characters(summary.replace("?", UNKNOWN_MARKER), text, set(text) & set("ã¥Łźőű東京😀"))
    assert reply == (Reply(expected_summary) if expected_summary else Reply("", UNKNOWN_CHARACTERS))
