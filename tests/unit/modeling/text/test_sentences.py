import pytest

from winsum.modeling.text.sentences import find_last_sentence_end


@pytest.mark.parametrize(
    ("expected", "truncated_sentence"),
    [
        ("Der Herd ist rot.", " Das kostet ca."),
        ("Der Herd ist rot.", " Das kostet ca. 20"),
        ("Der Herd ist rot.", " Tee bzw. Kaffee, z.B. Mokka"),
        ("Der Herd ist rot.", " Er kommt am 3. Mai"),
        ("It is red.", " It weighs approx."),
        ("It is red.", " Prof. J. Smith of the U.S. Army runs setup.py"),
        ("It weighs 5 kg.", " Then"),
        ("It opened in 1999.", " Then"),
        ("It isn't.", " Then"),
        ('He said "Go."', " Then"),
        ("It is red (very red.)", " Then"),
        ("it is red.", " it is"),
        ("Чай хороший.", " Магазин на ул. Ленина"),
        ("چائے اچھی ہے۔", " قیمت"),
        ("चाय अच्छी है।", " डॉ. शर्मा"),
        ("彼は「行く。」", "そして３．５"),
        ("", "It costs 3.50 in St. Louis"),
    ],
)
def test_summary_is_trimmed_to_last_sentence(expected, truncated_sentence):
    summary = expected + truncated_sentence
    assert summary[: find_last_sentence_end(summary, summary)] == expected


def test_source_identifies_unlisted_abbreviation():
    summary = "Sedia rossa. Costa circ."
    assert find_last_sentence_end(summary, f"{summary} 20 euro.") == len("Sedia rossa.")
    assert find_last_sentence_end(summary, f"{summary} Grazie.") == len(summary)
