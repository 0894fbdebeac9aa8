import time
import unicodedata

import pytest
from hypothesis import given

from tests.support.strategies import ANY_TEXT
from winsum.modeling.text.cleaning import MAX_TEXT_CHARACTERS, clean_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Good.<br /><br />Very<BR>good", "Good. Very good"),
        ('See <a href="http://x.org/?a=1&b=2" rel=nofollow>this</a>, <b>un</b>real', "See this, unreal"),
        ("fish &amp; chips &lt;3 &#233;&#x4e2d; &quot;x&quot;", 'fish & chips <3 é中 "x"'),
        ("3 < 5 and 7 > 2", "3 < 5 and 7 > 2"),
        ("a<b and c>d, <me@example.org>, <grin>", "a<b and c>d, <me@example.org>, <grin>"),
        ("this&not that, AT&T, &nosuch;", "this&not that, AT&T, &nosuch;"),
        ("\ufeff a\x00b\u00a0\t c\r\ne\u0301 \ud800", "ab c\né"),
        ("Fix <Header /> and List<Article>, Optional<S>", "Fix <Header /> and List<Article>, Optional<S>"),
        ("Use `<br>` or Map<P>, git diff <a> <b>", "Use `<br>` or Map<P>, git diff <a> <b>"),
        ("<Title>x</Title> <P>one<p>two <B>bold</B><!-- no --><img src=x>", "<Title>x</Title> one two bold"),
        ("I don`t.<br />It isn`t", "I don`t. It isn`t"),
        ("- one \r\n\r\n\t- two\n", "- one\n- two"),
        ("中文，全角！", "中文，全角！"),
    ],
)
def test_clean_text_removes_markup_and_preserves_code(text, expected):
    assert clean_text(text) == expected


@given(ANY_TEXT)
def test_clean_text_collapses_whitespace_and_removes_control_characters(text):
    cleaned_text = clean_text(text)
    assert cleaned_text == "\n".join(" ".join(line.split()) for line in cleaned_text.split("\n") if line.strip())
    assert min(cleaned_text.replace("\n", ""), default=" ") >= " "


@pytest.mark.parametrize(
    "unit",
    ["\u0301\u0316", "\u0f73", "\u0301\u200b\u0316", "&#769;&#790;", "<script>", '<a b="', "<!--", "```<", "<o:p "],
)
def test_cleaning_time_is_linear_in_a_megabyte_of_repeats(unit):
    text = "<nav></nav>a" + unit * (1_000_000 // len(unit.encode()))
    start_time = time.process_time()
    cleaned_text = clean_text(text)
    assert time.process_time() - start_time < 5
    assert cleaned_text.startswith(("a", "á")) and len(cleaned_text) <= MAX_TEXT_CHARACTERS


@pytest.mark.parametrize("prefix_template", ["", "{}", "<style>{}p {{}}</style>", '<img src="data:{}">'])
def test_long_text_is_truncated_after_its_invisible_prefix(prefix_template):
    text = "e\u0301te\u0301 \u1112\u1161\u11ab " * 100_000
    expected = unicodedata.normalize("NFC", text)[:MAX_TEXT_CHARACTERS].rstrip()
    assert clean_text(prefix_template.format(" " * 900_000) + text) == expected
