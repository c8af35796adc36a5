"""Fits the WEIGHTS table in web_search_mcp.py, and writes it there. Needs numpy and scipy.

    python .ci/fit.py WCXB_FOLDER NEWS_AND_LANGUAGES_FOLDER [FOLDS]

With FOLDS it writes nothing, and estimates the scores on unseen sites by cross-validation in so many parts.

It maximises a smooth form of each page's F1, plus a little log-loss on single blocks, which steadies the fit, and a
penalty for a page that loses much of its content. The held-out quarter of WCXB's domains is never read. WCXB's articles
are long, English and well marked up, so each is also used cut short, with and without a disguise, to make the weights
lean on structure.
"""

import codecs
import itertools
import os
import random
import re
import sys
import zlib
from collections import Counter
from pathlib import Path
from statistics import mean
from typing import NamedTuple
from urllib.parse import urlsplit

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The order of sums must not vary, or the weights would.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import news_and_languages  # noqa: E402
import numpy as np  # noqa: E402
import wcxb  # noqa: E402
from scipy import sparse  # noqa: E402
from scipy.optimize import minimize  # noqa: E402
from scipy.special import expit  # noqa: E402

import web_search_mcp as product  # noqa: E402

SHARPNESS = 6  # This sets how steep the step is from dropping a block to keeping it.
ENOUGH_RECALL = 0.95
LOSS_OF_CONTENT = 0.7  # A page with less recall than that pays this many times the square of the shortfall.
RIDGE = 0.15
USUAL_RICHNESS = 0.75  # A weight is fitted as its value here and its slope, and both are kept small.
CLUTTER_AT_MOST = -0.5  # A cue for clutter counts against a block, even where the labels are too few to show it.


class Source(NamedTuple):
    """How the pages of one set enter the loss."""

    counts_for: float
    recall_weight: float  # How many extra words a lost one costs as much as. A phrase stands for a block.
    log_loss: float
    padding: int  # It is added to a page's count of labelled words, so that no tiny page rules the log-loss.


WCXB = Source(counts_for=1, recall_weight=1.6, log_loss=0.025, padding=150)
CUT_SHORT = WCXB._replace(counts_for=0.1)
NEWS = Source(counts_for=3, recall_weight=1.6, log_loss=0.125, padding=150)
LANGUAGES = Source(counts_for=4, recall_weight=0.6, log_loss=0.2, padding=10)


class Example(NamedTuple):
    """A labelled page. In the languages set each labelled phrase stands for a word, and no other text counts."""

    source: Source
    url: str
    richness: float
    features: sparse.csr_matrix  # It has a row for each block, and a column for each number in COLUMNS.
    words: list[list[str]]
    labels: list[float]
    content: list[str]
    groups: list[list[int]]


COLUMNS = {}  # Each feature's name gets the next number when it is first met.
MAX_COLUMNS = 200


def block_labels(blocks, content):
    """How much of each block is in the labelled content, by runs of three words."""
    text = f" {' '.join(content)} "
    runs = set(zip(content, content[1:], content[2:]))
    repeats = Counter(map(tuple, blocks))
    labels = []
    for words in blocks:
        found = text.count(f" {' '.join(words)} ")
        if len(words) < 5:
            labels.append(min(1, found / repeats[tuple(words)]))
        else:
            share = np.mean([run in runs for run in zip(words, words[1:], words[2:])])
            labels.append(share * min(1, max(1, found) / repeats[tuple(words)]))
    return labels


def rot13(text):
    return codecs.encode(text, "rot13")


def disguised(sample):
    """The page as an older site in another language might have it: no landmarks, and no word that we know."""
    html = re.sub(r"(?i)<(/?)(?:nav|footer|aside|main|article|header|section|figure)\b", r"<\1div", sample.html)
    html = re.sub(r"""(?i)(\s(?:class|id|role)=)("[^"]*"|'[^']*')""", lambda m: m[1] + rot13(m[2]), html)
    html = re.sub(r"(?<=>)[^<]+", lambda m: re.sub(r"(&\w+;)|[^&]+", lambda n: n[1] or rot13(n[0]), m[0]), html)
    return sample._replace(html=html, content=rot13(sample.content))


def parse(sample):
    return product.web_document(sample.html, sample.url, product.FetchOptions(), product.Deadline())


def blocks_of(document):
    return product.Layout(document, product.Deadline()).blocks


def cut_short(document, content, length):
    """Take all but about the first `length` words of the content out of the tree, and give the words that are left."""
    blocks = blocks_of(document)
    words = [wcxb.tokens(block.text) for block in blocks]
    left = []
    for block, text, label in zip(blocks, words, block_labels(words, content)):
        node = block.box.node
        if label <= 0.5:
            continue
        if len(left) < length:
            left += text
        elif block.grid or block.items == [node]:
            node.children = []
        else:
            node.children = [child for child in node.children if child not in block.items]
    return left


def example(source, url, document, words, labels, content):
    """Add the product's own features to a page's labels."""
    survey = product.Survey(product.Layout(document, product.Deadline()), document, document.title, url)
    features = np.zeros((len(words), MAX_COLUMNS))
    for found, numbers in product.findings(survey):
        columns = [COLUMNS.setdefault(name, len(COLUMNS)) for name in found]
        features[np.ix_(list(numbers), columns)] += list(found.values())
    return Example(source, url, survey.richness, sparse.csr_matrix(features), words, labels, content, survey.groups)


def wcxb_examples(samples):
    chance = random.Random(1)
    for sample in samples:
        versions = [(WCXB, sample)]
        if sample.kind == "article":
            versions += [(CUT_SHORT, sample), (CUT_SHORT, disguised(sample))]
        for source, version in versions:
            document = parse(version)
            content = wcxb.tokens(version.content)
            if source is CUT_SHORT:
                content = cut_short(document, content, chance.choice([80, 150, 300, 600]))
            if words := [wcxb.tokens(block.text) for block in blocks_of(document)]:
                yield example(source, sample.url, document, words, block_labels(words, content), content)


def news_examples(samples):
    for sample in samples:
        document = parse(sample)
        unscored = news_and_languages.headline_and_captions(sample)
        content = news_and_languages.without(sample.body, unscored).split()
        texts = [news_and_languages.spaced(block.text) for block in blocks_of(document)]
        if words := [[] if any(text in part for part in unscored) else text.split() for text in texts]:
            yield example(NEWS, sample.url, document, words, block_labels(words, content), content)


def language_examples(samples):
    for sample in samples:
        document = parse(sample)
        phrases = sample.wanted + sample.unwanted
        if words := [news_and_languages.phrases_in(block.text, phrases) for block in blocks_of(document)]:
            labels = [any(phrase in sample.wanted for phrase in found) for found in words]
            yield example(LANGUAGES, sample.url, document, words, labels, sample.wanted)


def word_counts(page):
    """How often each block has each distinct word of the page's content, in the order of the words' first use."""
    rows = {word: row for row, word in enumerate(Counter(page.content))}
    cells = [(rows[word], number) for number, words in enumerate(page.words) for word in words if word in rows]
    places = np.array(cells, dtype=int).reshape(-1, 2).T
    return sparse.csr_matrix((np.ones(len(cells)), places), (len(rows), len(page.words)))


class Loss:
    """The loss over some pages. Its arrays have an entry for each page, each block, or each distinct word of a page."""

    def __init__(self, pages):
        self.counts_for, self.recall_weight, log_loss, padding = np.array([page.source for page in pages]).T
        self.totals = np.array([len(page.content) for page in pages])
        self.page_of_block = np.repeat(range(len(pages)), [len(page.words) for page in pages])
        self.sizes = np.array([len(words) for page in pages for words in page.words])
        self.labels = np.array([label for page in pages for label in page.labels], dtype=float)
        self.page_of_word = np.repeat(range(len(pages)), [len(set(page.content)) for page in pages])
        self.wanted = np.array([count for page in pages for count in Counter(page.content).values()])
        self.counts = sparse.block_diag([word_counts(page) for page in pages], format="csr")
        importance = log_loss * self.counts_for / (self.totals + padding)
        self.importance = (self.sizes + 1) * (self.sizes > 0) * importance[self.page_of_block]

    def of_pages(self, scores):
        """The loss from F1 and from low recall, and its slope for each block's score."""
        page = self.page_of_block
        kept = expit(SHARPNESS * scores)
        got = self.counts @ kept
        shared = np.bincount(self.page_of_word, np.minimum(got, self.wanted), len(self.totals))
        size = np.bincount(page, kept * self.sizes) + self.recall_weight * self.totals + 1
        f_score = (1 + self.recall_weight) * shared / size
        shortfall = np.maximum(0, ENOUGH_RECALL - shared / (self.totals + 1)) * (self.totals > 0)
        gain_per_hit = (1 + self.recall_weight) / size + 2 * LOSS_OF_CONTENT * shortfall / (self.totals + 1)
        hits = self.counts.T @ (got < self.wanted)
        gain = hits * gain_per_hit[page] - self.sizes * (f_score / size)[page]
        slope = -SHARPNESS * kept * (1 - kept) * gain * self.counts_for[page]
        return self.counts_for @ (LOSS_OF_CONTENT * shortfall**2 - f_score), slope

    def of_blocks(self, scores):
        """The log-loss, and its slope for each block's score."""
        value = self.importance @ (np.logaddexp(0, scores) - self.labels * scores)
        return value, self.importance * (expit(scores) - self.labels)


def group_numbers(pages):
    """For each block, a number that it shares with the others of its group."""
    numbers, counter = [], itertools.count()
    for page in pages:
        own = {block: number for group, number in zip(page.groups, counter) for block in group}
        numbers += [own[block] for block in range(len(own))]
    return np.array(numbers)


def fit(pages):
    """The table of each feature's weight at richness 0 and at richness 1."""
    loss = Loss(pages)
    names = sorted(COLUMNS)
    plain = sparse.vstack([page.features for page in pages], format="csr")[:, [COLUMNS[name] for name in names]]
    richness = np.array([page.richness for page in pages])[loss.page_of_block]
    matrix = sparse.hstack([plain, sparse.diags(richness - USUAL_RICHNESS) @ plain], format="csr")
    group = group_numbers(pages)
    group_sizes = np.maximum(1, np.bincount(group))

    def with_group_mean(values):
        """As the product scores a block. The map is symmetric, so it carries slopes back too."""
        return (values + (np.bincount(group, values) / group_sizes)[group]) / 2

    def value_and_slope(weights):
        scores = with_group_mean(matrix @ weights)
        page_value, page_slope = loss.of_pages(scores)
        block_value, block_slope = loss.of_blocks(scores)
        value = page_value + block_value + RIDGE * (weights @ weights) / 2
        return value, matrix.T @ with_group_mean(page_slope + block_slope) + RIDGE * weights

    bounds = [(None, CLUTTER_AT_MOST if name in product.CLUTTER else None) for name in names]
    bounds += [(None, None)] * len(names)
    found = minimize(value_and_slope, np.zeros(len(bounds)), jac=True, bounds=bounds, options={"maxiter": 80})
    usual, slope = np.split(found.x, 2)
    return table_of(dict(zip(names, zip(usual - USUAL_RICHNESS * slope, usual + (1 - USUAL_RICHNESS) * slope))))


def table_of(weights):
    """The weights as the product has them, in three columns."""
    entries = [f"{name:<20}{poor:6.2f}{rich:6.2f}" for name, (poor, rich) in weights.items()]
    height = (len(entries) + 2) // 3
    return "\n".join("      ".join(entries[row::height]) for row in range(height))


def fold_of(url, folds):
    site = (urlsplit(url).hostname or url).removeprefix("www.")
    return zlib.crc32(site[::-1].encode()) % folds  # Reversed, the name gives other parts than the held-out quarter.


def cross_validate(pages, sets, folds):
    """Print the product's scores when each page is read with weights that were fitted without its site."""
    texts = {}
    for fold in range(folds):
        product.WEIGHTS = fit([page for page in pages if fold_of(page.url, folds) != fold])
        product.weight_table.cache_clear()
        for samples in sets.values():
            for sample in samples:
                if fold_of(sample.url, folds) == fold:
                    texts[sample.html] = product.extract(sample.html, sample.url, "text").content
    outputs = {name: [texts[sample.html] for sample in samples] for name, samples in sets.items()}
    scores = [wcxb.score(output, sample.content) for sample, output in zip(sets["wcxb"], outputs["wcxb"])]
    print(f"WCXB {mean(f1 for f1, _ in scores):.4f}, lose a fifth {mean(r < 0.8 for _, r in scores):.1%}")
    print(f"news {news_and_languages.news_f1(sets['news'], outputs['news']):.4f}")
    print(f"languages {news_and_languages.languages_f1(sets['languages'], outputs['languages']):.4f}")


def main(wcxb_folder, other_folder, folds=None):
    sets = {
        "wcxb": [sample for sample in wcxb.samples(wcxb_folder) if not sample.held_out],
        "news": news_and_languages.news(other_folder),
        "languages": news_and_languages.languages(other_folder),
    }
    pages = [*wcxb_examples(sets["wcxb"]), *news_examples(sets["news"]), *language_examples(sets["languages"])]
    if folds:
        cross_validate(pages, sets, int(folds))
        return
    table = fit(pages)
    path = Path(product.__file__)
    source = re.sub(r'(?s)WEIGHTS = """.*?"""', f'WEIGHTS = """\n{table}\n"""', path.read_text(encoding="utf-8"))
    path.write_text(source, encoding="utf-8")
    print(table)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
