"""Reads a report's page as a person would."""

import re
from html.parser import HTMLParser

MARKUP = '</div></style><script>alert(1)</script><img src="x"> &lt; {{ 7 }} $1$'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.pieces = [], []
        self.feed(html)
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.pieces.append(data)

    def all(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]

    def is_self_contained(self):
        links = [name for _, found in self.elements for name in found if name in ("src", "href")]
        return not (links or self.all("script") or re.search(r"url\(|@import", self.text))
