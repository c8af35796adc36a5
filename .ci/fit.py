"""Fits the WEIGHTS table in web_search_mcp.py, and writes it there. Needs numpy and scipy.

    python .ci/fit.py WCXB_FOLDER

It maximises a smooth form of the benchmark's own page-averaged F1, plus a little log-loss on single blocks, which
steadies the fit. The held-out quarter of the domains is never read. WCXB's articles are long, English and well marked
up, so each is used a second time, disguised and cut short, to make the weights lean on structure.
"""

import codecs
import os
import random
import re
import sys
from collections import Counter
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the order of sums must not vary, or the weights would
import numpy as np  # noqa: E402
import wcxb  # noqa: E402
from scipy import sparse  # noqa: E402
from scipy.optimize import minimize  # noqa: E402
from scipy.special import expit  # noqa: E402

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import web_search_mcp as product  # noqa: E402

RECALL_WEIGHT = 1.6  # losing content is worse than keeping noise
SHARPNESS = 3  # of the step from dropping a block to keeping it
LOG_LOSS = 0.02
RIDGE = 0.25
CLUTTER_AT_MOST = -0.5  # a cue for clutter counts against a block, even where the labels are too few to show it
DISGUISED = 0.15  # how much a disguised page counts


class Features(dict):
    """Stands in for a score, so that the product's own sums collect each block's features."""

    def __add__(self, other):
        return Features({**self, **other})


def block_labels(blocks, content):
    """How much of each block is in the labelled content, by runs of three words."""
    text = f" {' '.join(content)} "
    runs = set(zip(content, content[1:], content[2:]))
    repeats = Counter(map(tuple, blocks))
    for words in blocks:
        found = text.count(f" {' '.join(words)} ")
        if len(words) < 5:
            yield min(1, found / repeats[tuple(words)]) if words else 0
        else:
            share = np.mean([run in runs for run in zip(words, words[1:], words[2:])])
            yield share * min(1, max(1, found) / repeats[tuple(words)])


def disguised(sample):
    """The page as an older site in another language might have it: no landmarks, and no word that we know."""
    html = re.sub(r"(?i)<(/?)(?:nav|footer|aside|main|article|header|section|figure)\b", r"<\1div", sample.html)
    html = re.sub(r"""(?i)(\s(?:class|id|role)=)("[^"]*"|'[^']*')""", lambda m: m[1] + rot13(m[2]), html)
    html = re.sub(r"(?<=>)[^<]+", lambda m: re.sub(r"(&\w+;)|[^&]+", lambda n: n[1] or rot13(n[0]), m[0]), html)
    return sample._replace(html=html, content=rot13(sample.content))


def rot13(text):
    return codecs.encode(text, "rot13")


def parse(sample):
    return product.web_document(sample.html, sample.url, product.FetchOptions(), product.Deadline())


def cut_short(layout, content, words):
    """Take all but the first so many words of the content out of the tree, and give what is left of it."""
    blocks, left = [wcxb.tokens(block.text) for block in layout.blocks], []
    for block, text, label in zip(layout.blocks, blocks, block_labels(blocks, content)):
        if label > 0.5 and len(left) < words:
            left += text
        elif label > 0.5:
            whole = block.grid or block.items == [block.box.node]
            block.box.node.children = [] if whole else [n for n in block.box.node.children if n not in block.items]
    return left


class Data:
    """One row for each block, and one for each distinct word in each page's labelled content."""

    def __init__(self, samples):
        self.features, self.labels, self.sizes, self.page, self.richness = [], [], [], [], []
        self.wanted, self.word_page, self.pairs, self.counts_for = [], [], [], []
        chance = random.Random(1)
        for sample in samples:
            self.add(sample, 1)
            if sample.kind == "article":
                self.add(disguised(sample), DISGUISED, words=chance.choice([80, 150, 300, 600]))
        for name in ("labels", "sizes", "page", "richness", "wanted", "word_page", "counts_for"):
            setattr(self, name, np.array(getattr(self, name)))
        shape = (len(self.wanted), len(self.page))
        self.counts = sparse.csr_matrix((np.ones(len(self.pairs)), np.array(self.pairs).T), shape)
        self.pages = len(self.counts_for)
        self.totals = np.bincount(self.word_page, self.wanted, self.pages)

    def add(self, sample, counts_for, words=None):
        document = parse(sample)
        content = wcxb.tokens(sample.content)
        if words:
            content = cut_short(product.Layout(document, product.Deadline()), content, words)
        layout, number = product.Layout(document, product.Deadline()), len(self.counts_for)
        self.counts_for.append(counts_for)
        if not layout.blocks:
            return
        survey = product.Survey(layout, document, document.title, sample.url)
        blocks, wanted = [wcxb.tokens(block.text) for block in layout.blocks], Counter(content)
        rows = {word: len(self.wanted) + place for place, word in enumerate(wanted)}
        self.pairs += [(rows[w], n) for n, words in enumerate(blocks, len(self.page)) for w in words if w in rows]
        self.wanted += wanted.values()
        self.word_page += [number] * len(wanted)
        self.features += survey.scores(Features)
        self.labels += block_labels(blocks, content)
        self.sizes += map(len, blocks)
        self.page += [number] * len(blocks)
        self.richness += [survey.richness] * len(blocks)


def page_loss(data, kept):
    """The loss over whole pages when each block is kept to some degree, and its slope for each block's score."""
    got = data.counts @ kept
    shared = np.bincount(data.word_page, np.minimum(got, data.wanted), data.pages)
    size = np.bincount(data.page, kept * data.sizes, data.pages) + RECALL_WEIGHT * data.totals + 1
    f_score = (1 + RECALL_WEIGHT) * shared / size
    gain = (1 + RECALL_WEIGHT) * (data.counts.T @ (got < data.wanted)) - data.sizes * f_score[data.page]
    return -data.counts_for @ f_score, -SHARPNESS * kept * (1 - kept) * gain * (data.counts_for / size)[data.page]


def fit(data):
    """Each feature's weight at richness 0 and at richness 1."""
    names = {name: place for place, name in enumerate(sorted(set().union(*data.features)))}
    cells = np.array([(n, names[name], value) for n, row in enumerate(data.features) for name, value in row.items()])
    plain = sparse.csr_matrix((cells[:, 2], cells[:, :2].T.astype(int)))
    matrix = sparse.hstack([sparse.diags(1 - data.richness) @ plain, sparse.diags(data.richness) @ plain]).tocsr()
    importance = (data.sizes + 1) * (data.counts_for / (data.totals + 150))[data.page]
    importance *= LOG_LOSS * data.counts_for.sum() / importance.sum()

    def loss(weights):
        scores = matrix @ weights
        value, slope = page_loss(data, expit(SHARPNESS * scores))
        value += importance @ (np.logaddexp(0, scores) - data.labels * scores)
        slope += importance * (expit(scores) - data.labels)
        poor, rich = np.split(weights, 2)
        mean, gap = (poor + 3 * rich) / 4, rich - poor  # both are kept small; most pages are rich
        pull = np.concatenate([mean / 4 - gap, 3 * mean / 4 + gap])
        return value + RIDGE * (mean @ mean + gap @ gap) / 2, matrix.T @ slope + RIDGE * pull

    bounds = [(None, CLUTTER_AT_MOST if name in product.CLUTTER else None) for name in names] * 2
    found = minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds, options={"maxiter": 200}).x
    return dict(zip(names, zip(*np.split(found, 2))))


def main(folder):
    weights = fit(Data([sample for sample in wcxb.samples(folder) if not sample.held_out]))
    entries = [f"{name:<20}{poor:6.2f}{rich:6.2f}" for name, (poor, rich) in weights.items()]
    height = -(-len(entries) // 3)
    table = "\n".join("      ".join(entries[row::height]) for row in range(height))
    path = Path(product.__file__)
    source = re.sub(r'(?s)WEIGHTS = """.*?"""', f'WEIGHTS = """\n{table}\n"""', path.read_text(encoding="utf-8"))
    path.write_text(source, encoding="utf-8")
    print(table)


if __name__ == "__main__":
    main(*sys.argv[1:])
