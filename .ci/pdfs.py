"""PDFs read by us and by plain pypdf: the words against pdftotext's, and the time.

Usage: python .ci/pdfs.py FILE_OR_FOLDER...    It needs pdftotext (poppler-utils), pypdf and pypdfium2.
"""

import gzip
import io
import logging
import re
import subprocess
import sys
import time
import unicodedata
from collections import Counter
from pathlib import Path
from statistics import mean

import pypdf
import rig  # noqa: F401 (it puts the product on the path)

import web_search_mcp as product

POOR = 0.95
OUR_MARKS = re.compile(r"(?m)^\[Page \d+\]$|^\(no text; it may be a scan\)$")
WORD = re.compile(rf"[{product.CJK}]|[^\W{product.CJK}]+")


def words(text):
    """How often each word occurs. A CJK character counts as a word, since those scripts have no spaces."""
    return Counter(WORD.findall(unicodedata.normalize("NFKC", text).lower()))


def f1(found, wanted):
    total = sum(found.values()) + sum(wanted.values())
    return 2 * sum((found & wanted).values()) / total if total else 1.0


def by_pdftotext(body):
    return subprocess.run(["pdftotext", "-", "-"], input=body, capture_output=True).stdout.decode(errors="replace")


def by_us(body):
    return OUR_MARKS.sub("", product.extract(body).content)


def by_pypdf(body):
    return "\n".join(page.extract_text() for page in pypdf.PdfReader(io.BytesIO(body)).pages)


def measure(read, body, wanted):
    """One reader's F1 on one file, and the seconds that it took. A failure reads no words."""
    started = time.perf_counter()
    try:
        text = read(body)
    except Exception:
        text = ""
    seconds = time.perf_counter() - started
    return f1(words(text), wanted), seconds


def compare(paths):
    """Print each reader's mean F1, its time and its poor files. Our time includes starting the child process."""
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    readers = {"ours": by_us, "pypdf": by_pypdf}
    scores = {name: {} for name in readers}
    seconds = Counter()
    for path in map(Path, paths):
        body = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        wanted = words(by_pdftotext(body))
        for name, read in readers.items():
            scores[name][path], taken = measure(read, body, wanted)
            seconds[name] += taken
    for name, by_file in scores.items():
        poor = [f"{path.name} {score:.3f}" for path, score in by_file.items() if score < POOR]
        print(f"{name}: F1 {mean(by_file.values()):.4f} on {len(by_file)} files, in {seconds[name]:.1f} s")
        print(f"  {len(poor)} under {POOR}: {', '.join(poor)}")
    print(f"We read at {seconds['pypdf'] / seconds['ours']:.1f} times pypdf's speed.")


def pdfs_in(path):
    return sorted([*path.rglob("*.pdf"), *path.rglob("*.pdf.gz")]) if path.is_dir() else [path]


def main():
    paths = [path for argument in sys.argv[1:] for path in pdfs_in(Path(argument))]
    if not paths:
        sys.exit(__doc__)
    compare(paths)


if __name__ == "__main__":
    main()
