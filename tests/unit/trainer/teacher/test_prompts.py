import pytest

from winsum.trainer.settings.teacher import TeacherSettings
from winsum.trainer.teacher.prompts import Prompt
from winsum.trainer.teacher.schema import split_key_words


@pytest.mark.parametrize(
    ("pairs", "expected_instruction"),
    [
        ([], "one short sentence, in the same language as the text"),
        ([("The beans were stale.", "Stale beans")], "about 2 words, in the same language as the text"),
        ([("急須に傷がありました。", "急須に傷")], "about 4 characters, in the same language as the text"),
        ([("Die Bohnen waren alt.", "Stale beans")], "about 2 words, in the same language as the example summaries"),
    ],
)
def test_default_chat_prompt_states_the_length_and_language(pairs, expected_instruction):
    assert expected_instruction in Prompt.from_settings(TeacherSettings(teacher="chat"), pairs, is_chat=True).template


def test_word_segmentation_of_the_cache_key_is_fixed():
    expected_words = ["don't", "pay", "3.50", "for", "bob", "ab-12", "急", "須", "น้ำ", "ดี"]
    assert split_key_words("Don't pay 3.50 for Bob's AB-12... 急須 น้ำดี") == expected_words
