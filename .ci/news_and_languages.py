"""Reads and scores two small sets of labelled pages, which share a folder.

News: pages of the article-extraction-benchmark (Scrapinghub, 2020, MIT), each with its article's body.
https://github.com/scrapinghub/article-extraction-benchmark

Languages: pages of trafilatura's evaluation set (Adrien Barbaresi and contributors, Apache-2.0), mostly German, each
with phrases that must and must not be kept. https://github.com/adbar/trafilatura

The labels are those projects' own, and the pages belong to their publishers. The folder holds news.json and
languages.json, which give the labels by file name, and the pages under news/ and languages/.
"""

import json
import sys
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import wcxb

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import web_search_mcp as product  # noqa: E402


class News(NamedTuple):
    url: str
    html: str
    body: str


class Phrases(NamedTuple):
    url: str
    html: str
    wanted: list[str]
    unwanted: list[str]


def labelled_pages(folder, name):
    """Each page of one set, as its decoded HTML and its label."""
    path = Path(folder, f"{name}.json")
    if not path.is_file():
        raise SystemExit(f"{folder} holds no {path.name}. Give the folder of the unpacked news and languages sets.")
    for file_name, label in json.loads(path.read_text(encoding="utf-8")).items():
        yield product.extract(Path(folder, name, file_name).read_bytes(), format="html").content, label


def news(folder):
    return [News(label["url"], html, label["body"]) for html, label in labelled_pages(folder, "news")]


def languages(folder):
    pages = labelled_pages(folder, "languages")
    return [Phrases(label["url"], html, label["with"], label["without"]) for html, label in pages]


def spaced(text):
    """The words of a text with a space on both sides of each, so that `in` finds only whole words."""
    return f" {' '.join(wcxb.tokens(text))} "


def headline_and_captions(sample):
    """The texts that the news score leaves out, as `spaced` writes them, longest first."""
    root = product.parse_html(sample.html, sample.url, product.Deadline()).root
    nodes = [node for node in root.descendants() if node.tag in ("h1", "figcaption") or "caption" in node.get("class")]
    texts = [spaced(product.plain_text([node])) for node in nodes]
    return sorted([text for text in texts if 0 < len(text.split()) < 150], key=len, reverse=True)


def without(text, parts):
    """The words of a text, less one occurrence of each of the parts."""
    text = spaced(text)
    for part in parts:
        text = text.replace(part, " ", 1)
    return text


def news_f1(samples, outputs):
    """The mean F1 over bags of words, with headline and captions left out on both sides."""
    scores = []
    for sample, output in zip(samples, outputs):
        parts = headline_and_captions(sample)
        f1, _ = wcxb.score(without(output, parts), without(sample.body, parts))
        scores.append(f1)
    return mean(scores)


def phrases_in(text, phrases):
    """Those of the phrases that a text holds, however white space is set."""
    text = " ".join(text.split())
    return [phrase for phrase in phrases if " ".join(phrase.split()) in text]


def languages_f1(samples, outputs):
    """F1 over the phrases of all pages together."""
    right = sum(len(phrases_in(output, sample.wanted)) for sample, output in zip(samples, outputs))
    wrong = sum(len(phrases_in(output, sample.unwanted)) for sample, output in zip(samples, outputs))
    return 2 * right / (right + wrong + sum(len(sample.wanted) for sample in samples))


def scores(folder, extract):
    """The F1 on the news and on the languages set of `extract(html, url)`, which gives a page's plain text."""
    figures = {}
    for name, samples, f1 in (("news", news(folder), news_f1), ("languages", languages(folder), languages_f1)):
        figures[name] = f1(samples, [extract(sample.html, sample.url) for sample in samples])
    return figures
