"""Search questions with their right answers, taken from the back-of-book indexes of two manuals that Debian ships."""

import html
import random
import re
import shutil
from pathlib import Path

PYTHON = Path("/usr/share/doc/python3.11/html")
POSTGRES = Path("/usr/share/doc/postgresql-doc-15/html")


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def python_entries():
    """Each top-level entry of the general index, without its remark in brackets, and the pages listed under it."""
    source = (PYTHON / "genindex-all.html").read_text(encoding="utf-8")
    depth, term = 0, ""
    for piece in re.split(r"(?=<li>|</?ul>)", source[source.index("<table") : source.rindex("</table>")]):
        depth += piece.startswith("<ul>") - piece.startswith("</ul>")
        if piece.startswith("<li>"):
            if depth == 1:
                term = re.sub(r" \(.*|,? ?\[\d+\].*", "", words(piece))
            yield term, re.findall(r'href="([^"#]+)', piece)


def postgres_entries():
    source, term = (POSTGRES / "bookindex.html").read_text(encoding="utf-8"), ""
    for attributes, entry in re.findall(r"(?s)<dt([^>]*)>(.*?)</dt>", source):
        if "id=" in attributes:
            term = words(entry.partition("<a ")[0]).rstrip(",")
        yield term, re.findall(r'href="([^"#]+)', entry)


MANUALS = {"python3.11-doc": (PYTHON, python_entries), "postgresql-doc-15": (POSTGRES, postgres_entries)}


def questions(manual, seed, count=500):
    answers = {}
    for term, pages in MANUALS[manual][1]():
        if pages and re.search(r"[A-Za-z]{2}", term):
            answers.setdefault(term, set()).update(pages)
    return random.Random(seed).sample(sorted(answers.items()), count)


def copy_without_index(manual, target):
    """The manual's HTML pages, less the index pages that the answers come from."""
    root = MANUALS[manual][0]
    for path in root.rglob("*.html"):
        if not path.name.startswith(("genindex", "bookindex", "py-modindex")):
            (target / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target / path.relative_to(root))


def reciprocal_rank(urls, pages):
    ranks = (rank for rank, url in enumerate(urls[:10], 1) if any(url.endswith("/" + page) for page in pages))
    return 1 / next(ranks, float("inf"))
