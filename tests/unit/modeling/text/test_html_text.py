import pytest
from hypothesis import given
from hypothesis import strategies as st

from winsum.modeling.text.cleaning import clean_text

OUTLOOK_MESSAGE = """<html xmlns:o="urn:schemas-microsoft-com:office:office"><head><meta charset=utf-8>
<title>Message</title><!--[if gte mso 9]><xml><o:shapedefaults v:ext="edit" /><w:View>Normal</w:View></xml><![endif]-->
<style><!-- p.MsoNormal {margin:0cm;} --></style></head><body lang=EN-GB link="#0563C1"><div class=WordSection1>
<p class=MsoNormal><![if !supportLists]><![endif]>{}<o:p></o:p></p><p class=MsoNormal><o:p>&nbsp;</o:p></p></div>"""
DOCUMENTS = [
    OUTLOOK_MESSAGE,
    "<style>p { margin: 0; font-family: Arial }</style><p>{}</p>",
    "<STYLE type='text/css'>a > b { color: red }</STYLE>{}",
    "<script>if (a<b && c>d) write('<p>x</p>', html`y`)</script><p>{}</p>",
    '<script type="application/ld+json">{"a": "b"}</script>{}',
    "<p class=MsoNormal><o:p>{}</o:p></p>",
    '<?xml:namespace prefix = o ns = "urn:x" /><st1:City w:st="on">{}</st1:City>',
    "<!doctype html><body>{}",
    "<div contenteditable>{}</div>",
    "<table><tr><td nowrap>{}</td></tr></table><hr noshade>",
    "<!DOCTYPE html><main><nav></nav><my-card>{}</my-card><svg><title>icon</title><path d='M0'/></svg></main>",
    '<img alt="a > b"><a onclick="return a<b" href=x>{}</a>',
    "<!-- <b>old</b> text -->{}",
    "<!-- a > b -->{}",
    "<!--[if mso]>Outlook only<![endif]--><!--[if !mso]><!-->{}<!--<![endif]-->",
    "<p>{}</p><style>p { margin: 0; font-fam",
    '<style>p {}</style>{}<a href="http://trunc',
]


def insert_text(document, text):
    before, _, after = document.rpartition("{}")
    return before + text + after


@pytest.mark.parametrize("document", DOCUMENTS)
@pytest.mark.parametrize(
    "text", ["Bitter coffee", "a<b and c>d, 3 < 5, <me@example.org>, List<Article>, `<br>`, AT&T &amp;lt; this&not"]
)
def test_document_is_read_as_its_visible_text(document, text):
    assert clean_text(insert_text(document, text)) == clean_text(text)


@pytest.mark.parametrize(
    "text",
    [
        "The <script> tag does not load (Safari), nor does <style>",
        "<script> tags are ignored; see <title>",
        "Write `<script>run()</script>` or `<style>` here",
        "```\n<script>run()</script>\n```",
        'Fix <input type="text"> and <select multiple>',
        '<?xml version="1.0"?> <name>Sam</name> <my-card></my-card>',
        "<Button>Save</Button>, vector<std::string>, <http://example.org>, <x:int>",
        'Start the page with <!DOCTYPE html> and add <base href="/">',
        "An arrow --> and an unclosed <!-- comment",
    ],
)
def test_prose_and_code_are_unchanged(text):
    assert clean_text(text) == text


@given(st.lists(st.sampled_from(["<", ">", "</", "<!--", "-->", "<![if ", "<o:p", "<style", "script", '="', "`", " "])))
def test_text_before_malformed_markup_is_kept(fragments):
    assert clean_text("<nav></nav>Bitter coffee " + "".join(fragments)).startswith("Bitter coffee")
