"""A minimal report, and a parser for the HTML pages rendered from it."""

from html.parser import HTMLParser

SCORES = {"rouge1": 41.25, "rouge2": 7.0, "rougeL": 33.0, "bleu": 3.0, "distinct": 0.5, "words": 4.0}
REPORT = {
    "rows": 1200,
    "model": SCORES | {"intervals": {"rouge1": [39.0, 43.5]}},
    "baselines": {"first_words": SCORES | {"rouge1": 11.9}, "most_frequent": SCORES | {"rouge1": 5.9}},
    "data": {"synthetic": False, "rows": {"train": 9000}, "dropped": {"blank text": 3}, "cut": {}, "vocab_size": 800},
}


class ParsedPage(HTMLParser):
    """Collects a page's tag names, attributes, and text outside of script and style elements."""

    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.attributes = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        if self.cdata_elem is None:
            self.text += data
