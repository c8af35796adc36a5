"""Office files that real programs write, read by us, by markitdown and by anydoc."""

import io
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from datetime import date, timedelta
from pathlib import Path

import manuals
from rig import show, timed

import web_search_mcp as product

# Run by the peers' own interpreter. Both convert on this machine.
PEERS = """
import json, sys, time
import anydoc, markitdown

converter = markitdown.MarkItDown()

def best_of_three(convert):
    runs = []
    for _ in range(3):
        started = time.perf_counter()
        text = convert()
        runs.append(((time.perf_counter() - started) * 1000, text))
    return min(runs)

path = sys.argv[1]
ways = [lambda: converter.convert(path).markdown, lambda: anydoc.to_markdown(path)]
print(json.dumps(list(map(best_of_three, ways))))
"""


def written(page, suffix):
    """A page's main content as pandoc writes it."""
    markdown = product.extract(page.read_bytes()).content.encode()
    line = ["pandoc", "-f", "gfm", "-t", suffix, "-o", "-", "--slide-level", "3"]
    return subprocess.run(line, input=re.sub(rb"!\[", b"[", markdown), capture_output=True, check=True).stdout


def workbook(rows):
    import openpyxl

    book, chance = openpyxl.Workbook(), random.Random(1)
    book.active.append(["Order", "Customer", "Day", "Amount", "Share", "Note"])
    for number in range(rows):
        day, amount = date(2026, 1, 1) + timedelta(number % 365), chance.randrange(10**6) / 100
        book.active.append([number, f"Customer {chance.randrange(500)}", day, amount, number % 100, "paid in full"])
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def small_pdf():
    from test_web_search_mcp import pdf

    return pdf(*(f"Tide table {number}" for number in range(5)))


def words(markdown):
    return set(re.findall(r"[^\W_]+", product.LINK_TARGET.sub("]", markdown).lower()))


def compare():
    files = {"orders.xlsx": workbook(200), "many-orders.xlsx": workbook(10_000)}
    for page in (manuals.POSTGRES / "functions-string.html", manuals.PYTHON / "howto/logging.html"):
        files |= {f"{page.stem}.{suffix}": written(page, suffix) for suffix in ("docx", "pptx", "epub")}
    rows = [["", "ours, ms", "markitdown", "ratio", "anydoc", "words that both find and we do not"]]
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, name) for name in files]
        for path in paths:
            path.write_bytes(files[path.name])
        for path in paths[0], paths[2], paths[3]:
            line = ["soffice", "--headless", "--convert-to", path.suffix[1:], "--outdir", f"{scratch}/libre", path]
            subprocess.run(line, check=True, capture_output=True)
        for path in [*paths, *sorted(Path(scratch, "libre").iterdir())]:
            line = [os.environ.get("CONVERTERS_PYTHON", sys.executable), "-c", PEERS, path]
            (slow, first), (fast, second) = json.loads(subprocess.check_output(line))
            ours = min(timed(product.extract, path.read_bytes()) for _ in range(3))
            missing = (words(first) & words(second)) - words(product.extract(path.read_bytes()).content)
            rows.append([path.relative_to(scratch), ours, slow, slow / ours, fast, sorted(missing)[:9]])
    show("Office files, best of three", rows)
