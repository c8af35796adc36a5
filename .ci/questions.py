"""Scores search on questions in plain words. Their folder holds tasks.jsonl and xquad.LANGUAGE.json.

The tasks are lines from tldr-pages (its contributors, CC-BY-4.0), each with its example and the man page that answers
it. The pages are man1, man5 and man8 of PACKAGES in Debian 12, made by `mandoc -Thtml`. XQuAD is by Artetxe, Ruder
and Yogatama (2020, CC-BY-SA-4.0). Half of the pages' tasks, and half of the articles' questions, are set aside: no
tuning may look at them.
"""

import json
import re
import subprocess
import tempfile
import time
import zlib
from pathlib import Path
from statistics import mean, median

import manuals
from rig import ask_tool

import web_search_mcp as product

PACKAGES = (
    "coreutils util-linux systemd procps iproute2 tar curl rsync openssh-client findutils grep sed diffutils e2fsprogs "
    "apt dpkg passwd mount gzip wget lvm2"
)


def is_set_aside(name):
    return zlib.crc32(name.encode()) % 2 == 0


def make_man_pages(target):
    target.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["apt-get", "download", "-qq", *PACKAGES.split()], cwd=scratch, check=True, capture_output=True)
        for package in Path(scratch).glob("*.deb"):
            subprocess.run(["dpkg-deb", "-x", package, scratch], check=True)
        for page in Path(scratch).glob("usr/share/man/man[158]/*.gz"):
            if not page.is_symlink():
                html = subprocess.run(["mandoc", "-Thtml", page], capture_output=True).stdout
                (target / f"{page.stem}.html").write_bytes(html)


def tasks(folder, set_aside):
    rows = map(json.loads, (Path(folder) / "tasks.jsonl").read_text(encoding="utf-8").splitlines())
    return [row for row in rows if is_set_aside(row["page"]) == set_aside]


def right_page(client, rows):
    """MRR@10."""
    found = ([hit.url for hit in client.search(row["task"], 10)] for row in rows)
    return mean(manuals.reciprocal_rank(urls, [row["page"]]) for urls, row in zip(found, rows))


def option_shown(client, rows):
    """How often one default reply shows the task's one long option, and the median size of those replies."""
    shown, sizes = [], []
    for row in rows:
        if len(options := set(re.findall(r"(?<![\w-])--[a-z][\w-]+", row["example"]))) == 1:
            reply = ask_tool(client, "web_search", query=f"{row['page'].rsplit('.', 2)[0]} {row['task']}")
            shown.append(bool(re.search(re.escape(options.pop()) + r"(?![\w-])", reply)))
            sizes.append(len(reply))
    return mean(shown), median(sizes)


def answers_found(folder, set_aside):
    """For each language, how often 2,000 characters of one long page hold the answer with some of its context."""
    for path in sorted(Path(folder).glob("xquad.*.json")):
        articles = json.loads(path.read_text(encoding="utf-8"))["data"]
        paragraphs = [(article["title"], part) for article in articles for part in article["paragraphs"]]
        page = product.Page("", "", "\n\n".join(part["context"] for _, part in paragraphs))
        asked = [(part, qa) for title, part in paragraphs if is_set_aside(title) == set_aside for qa in part["qas"]]
        found = []
        for part, qa in asked:
            start, answer = qa["answers"][0]["answer_start"], qa["answers"][0]["text"]
            wanted = part["context"][max(0, start - 8) : start + len(answer) + 8].strip()
            found.append(any(wanted in passage.text for passage in product.passages(page, qa["question"], 2000)))
        yield path.suffixes[0][1:], mean(found)


def option_in_passages(client, folder, rows):
    """How often 2,000 characters of the right man page's passages show the task's one long option."""
    shown = []
    for row in rows:
        if len(options := set(re.findall(r"(?<![\w-])--[a-z][\w-]+", row["example"]))) == 1:
            found = product.passages(client.fetch((folder / row["page"]).as_uri()), row["task"], 2000)
            shown.append(any(re.search(re.escape(*options) + r"(?![\w-])", passage.text) for passage in found))
    return mean(shown)


def manual_questions(set_aside):
    """Questions on five manuals. One model wrote them and their answers, and another wrote `also` from them alone."""
    rows = json.loads(Path(__file__).with_name("manual_questions.json").read_text(encoding="utf-8"))
    return rows[set_aside::2]


def first_replies(client, rows, with_also):
    """For each question: whether the first reply shows the answer, its characters, and its milliseconds."""
    for row in rows:
        started = time.perf_counter()
        reply = ask_tool(client, "web_search", query=row["question"], also=row["also"] if with_also else [])
        elapsed = (time.perf_counter() - started) * 1000
        text = " ".join(re.sub(r"(?m)^ *>|[`*\\]", "", reply).split())
        yield bool(re.search(row["answer"], text, re.IGNORECASE)), len(reply), elapsed
