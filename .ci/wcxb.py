"""Reads and scores WCXB, the Web Content Extraction Benchmark (Murrough Foley, 2026, CC-BY-4.0).

https://github.com/Murrough-Foley/web-content-extraction-benchmark
"""

import gzip
import json
import re
import zlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit


class Sample(NamedTuple):
    url: str
    kind: str
    html: str
    content: str
    held_out: bool  # true for a quarter of the domains, which no fitting or tuning may look at


def samples(folder):
    """Every labelled page under a folder that holds ground-truth/ and html/, at any depth."""
    paths = sorted(Path(folder).glob("**/ground-truth/*.json"))
    if not paths:
        raise SystemExit(f"{folder} holds no ground-truth/*.json. Give the folder of the unpacked benchmark.")
    for path in paths:
        label = json.loads(path.read_text(encoding="utf-8"))
        url = label.get("url") or ""
        domain = (urlsplit(url).hostname or path.stem).removeprefix("www.")
        html = gzip.decompress((path.parent.parent / "html" / f"{path.stem}.html.gz").read_bytes())
        kind, content = label["_internal"]["page_type"]["primary"], label["ground_truth"]["main_content"] or ""
        yield Sample(url, kind, html.decode("utf-8", "replace"), content, zlib.crc32(domain.encode()) % 4 == 0)


def tokens(text):
    return re.findall(r"\w+", text.lower())


def score(output, content):
    """F1 and recall over bags of words. A page whose label is empty scores 0, and has nothing to lose."""
    got, wanted = Counter(tokens(output)), Counter(tokens(content))
    shared, total = sum((got & wanted).values()), sum(wanted.values())
    return (2 * shared / (sum(got.values()) + total), shared / total) if total else (0.0, 1.0)
