"""Fits the WEIGHTS table in web_search_mcp.py, and writes it there. Needs numpy and scipy.

    python .ci/fit.py WCXB_FOLDER

It maximises a smooth form of the benchmark's own page-averaged F1, plus a little log-loss on single blocks, which
steadies the fit. The held-out quarter of the domains is never read.
"""

import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import wcxb
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import web_search_mcp as product  # noqa: E402

RECALL_WEIGHT = 1.3  # losing content is worse than keeping noise
SHARPNESS = 2  # of the step from dropping a block to keeping it
LOG_LOSS = 0.05
RIDGE = 0.15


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


class Data:
    """One row for each block, and one for each distinct word in each page's labelled content."""

    def __init__(self, samples):
        self.features, self.labels, self.sizes, self.page, self.richness = [], [], [], [], []
        self.wanted, self.word_page, self.pairs = [], [], []
        for number, sample in enumerate(samples):
            self.add(number, sample)
        for name in ("labels", "sizes", "page", "richness", "wanted", "word_page"):
            setattr(self, name, np.array(getattr(self, name)))
        shape = (len(self.wanted), len(self.page))
        self.counts = sparse.csr_matrix((np.ones(len(self.pairs)), np.array(self.pairs).T), shape)
        self.pages = len(samples)
        self.totals = np.bincount(self.word_page, self.wanted, self.pages)

    def add(self, number, sample):
        document = product.parse_html(sample.html, product.Deadline(), skim=True)
        layout = product.Layout(document)
        if not layout.blocks:
            return
        survey = product.Survey(layout, document, product.title_of(document, layout), sample.url)
        blocks, content = [wcxb.tokens(block.text) for block in layout.blocks], wcxb.tokens(sample.content)
        wanted = Counter(content)
        rows = {word: len(self.wanted) + place for place, word in enumerate(wanted)}
        self.pairs += [(rows[w], n) for n, words in enumerate(blocks, len(self.page)) for w in words if w in rows]
        self.wanted += wanted.values()
        self.word_page += [number] * len(wanted)
        self.features += survey.scores(Features)
        self.labels += block_labels(blocks, content)
        self.sizes += map(len, blocks)
        self.page += [number] * len(blocks)
        self.richness += [survey.richness] * len(blocks)


def fit(data):
    """Each feature's weight at richness 0 and at richness 1."""
    names = {name: place for place, name in enumerate(sorted(set().union(*data.features)))}
    cells = np.array([(n, names[name], value) for n, row in enumerate(data.features) for name, value in row.items()])
    plain = sparse.csr_matrix((cells[:, 2], cells[:, :2].T.astype(int)))
    middle = data.richness.mean()
    matrix = sparse.hstack([plain, sparse.diags(data.richness - middle) @ plain]).tocsr()
    importance = (data.sizes + 1) / (data.totals[data.page] + 150)
    importance *= LOG_LOSS * data.pages / importance.sum()

    def loss(weights):
        scores = matrix @ weights
        kept = expit(SHARPNESS * scores)
        got = data.counts @ kept
        shared = np.bincount(data.word_page, np.minimum(got, data.wanted), data.pages)
        size = np.bincount(data.page, kept * data.sizes, data.pages) + RECALL_WEIGHT * data.totals + 1
        f_score = (1 + RECALL_WEIGHT) * shared / size
        gain = (1 + RECALL_WEIGHT) * (data.counts.T @ (got < data.wanted)) - data.sizes * f_score[data.page]
        slope = importance * (expit(scores) - data.labels) - SHARPNESS * kept * (1 - kept) * gain / size[data.page]
        value = importance @ (np.logaddexp(0, scores) - data.labels * scores) - f_score.sum()
        return value + RIDGE * weights @ weights / 2, matrix.T @ slope + RIDGE * weights

    found = minimize(loss, np.zeros(matrix.shape[1]), jac=True, method="L-BFGS-B", options={"maxiter": 200}).x
    base, tilt = np.split(found, 2)
    return {name: (base[n] - middle * tilt[n], base[n] + (1 - middle) * tilt[n]) for name, n in names.items()}


def main(folder):
    weights = fit(Data([sample for sample in wcxb.samples(folder) if not sample.held_out]))
    entries = [f"{name:<16}{poor:6.2f}{rich:6.2f}" for name, (poor, rich) in weights.items()]
    height = -(-len(entries) // 3)
    table = "\n".join("      ".join(entries[row::height]) for row in range(height))
    path = Path(product.__file__)
    source = re.sub(r'(?s)WEIGHTS = """.*?"""', f'WEIGHTS = """\n{table}\n"""', path.read_text(encoding="utf-8"))
    path.write_text(source, encoding="utf-8")
    print(table)


if __name__ == "__main__":
    main(*sys.argv[1:])
