"""Measures this server beside its peers, in one run and on loopback.

    python .ci/bench.py DATA_FOLDER [PART...]

DATA_FOLDER holds the folders wcxb, news-and-languages and questions. The parts are extraction, news, whole, server,
index, answers, first_replies, scale, sources, office and features.

With no part named, all run. They need `pip install trafilatura psutil` beside the tests' packages, and Debian's
kiwix-tools, zim-tools, mandoc, pandoc, libreoffice and the manuals that manual_questions.json names. REFERENCE_PYTHON
names an interpreter that has mcp-server-fetch, and CONVERTERS_PYTHON one that has markitdown[docx,xlsx,pptx] and
firecrawl-anydoc. PREVIOUS may name another copy of web_search_mcp.py, to measure beside this one.
"""

import contextlib
import gzip
import importlib.util
import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import mean, median

import manuals
import news_and_languages
import office
import psutil
import questions
import requests
import wcxb
from rig import LOOPBACK, OURS, Http, Site, Stdio, ask_tool, show, start_listener, timed

import web_search_mcp as product

HTML = "text/html; charset=utf-8"
POLICY = Path("/usr/share/doc/debian-policy/policy.pdf.gz")
POSTS = "//*[@class='comment-copy'] | //*[contains(@class, 'js-post-body')]/p"
POSTS += " | //*[contains(@class, 'crawler-post')]//*[@class='post']/p"
serial = itertools.count()  # makes a URL or a query that no cache has seen
PREVIOUS = os.environ.get("PREVIOUS")


def quality_rows(name, samples, outputs):
    scores = [wcxb.score(output, sample.content) for sample, output in zip(samples, outputs)]
    kinds = sorted({sample.kind for sample in samples})
    by_kind = [mean(f1 for (f1, _), sample in zip(scores, samples) if sample.kind == kind) for kind in kinds]
    return [name, mean(f1 for f1, _ in scores), f"{mean(recall < 0.8 for _, recall in scores):.1%}", *by_kind]


def extraction(samples):
    import trafilatura

    versions = {"ours": product}
    if PREVIOUS:
        spec = importlib.util.spec_from_file_location("previous", PREVIOUS)
        versions["previous"] = sys.modules["previous"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(versions["previous"])
    texts = {name: {s: ours.extract(s.html, s.url, "text").content for s in samples} for name, ours in versions.items()}
    texts["trafilatura"] = {sample: trafilatura.extract(sample.html, url=sample.url) or "" for sample in samples}
    for title, chosen in (("All pages", samples), ("Held-out quarter", [s for s in samples if s.held_out])):
        rows = [quality_rows(name, chosen, map(outputs.get, chosen)) for name, outputs in texts.items()]
        show(
            f"{title} ({len(chosen)})", [["", "F1", "lose a fifth", *sorted({sample.kind for sample in chosen})], *rows]
        )
    scripted = [sample for sample in samples if "<script" in sample.html]
    ways = [*(ours.extract for ours in versions.values()), partial(trafilatura.extract, output_format="markdown")]
    times = {}
    for sample in scripted:  # the better of two, as whoever goes first pays for the garbage of the last
        rounds = [[timed(way, sample.html, sample.url) for way in order] for order in (ways, ways[::-1])]
        times[sample] = list(map(min, rounds[0], rounds[1][::-1]))
    rows = [["", *texts, "ratio"]]
    for title, chosen in (("all", scripted), ("articles", [sample for sample in scripted if sample.kind == "article"])):
        means = list(map(mean, zip(*map(times.get, chosen))))
        rows.append([f"{title} ({len(chosen)})", *means, means[-1] / means[0]])
    show("HTML to Markdown on the pages that have their scripts, mean ms, the better of two runs", rows)


def news(folder):
    import trafilatura

    ways = {
        "ours": lambda html, url: product.extract(html, url, "text").content,
        "trafilatura": lambda html, url: trafilatura.extract(html, url=url) or "",
    }
    rows = [[name, *news_and_languages.scores(folder, way).values()] for name, way in ways.items()]
    show("Main content, F1", [["", "news", "languages"], *rows])


def whole(samples):
    """The share of pages on which lxml finds no block that the output lacks, letter for letter."""
    import trafilatura

    import test_web_search_mcp as tests

    sets = {
        manual: [(path.read_bytes(), "https://h.example/", area) for path in tests.manual_pages(manual, 200)[60:]]
        for manual, (_, area, _) in tests.MANUALS.items()  # The tests read the first 60.
    }
    sets["threads"] = [
        (s.html.encode(), s.url, POSTS) for s in samples if re.search("js-post-body|crawler-post", s.html)
    ]
    ways = {
        "ours": lambda html, url: product.extract(html, url, "text").content,
        "trafilatura": lambda html, url: (
            trafilatura.extract(html, url=url, favor_recall=True, with_metadata=True) or ""
        ),
    }

    def is_whole(way, html, url, area):
        text = tests.single_spaced(way(html, url))
        return all(block in text for block in tests.witnessed_blocks(html, area))

    counts = [
        [name, len(pages), *(sum(is_whole(way, *page) for page in pages) for way in ways.values())]
        for name, pages in sets.items()
    ]
    show("Pages that come whole", [["", "pages", *ways], *counts, ["all", *map(sum, list(zip(*counts))[1:])]])


def server(samples):
    pages = random.Random(1).sample([sample for sample in samples if "<script" in sample.html], 41)
    site = Site(lambda request: (HTML, pages[int(request.path[1:])].html.encode()))
    peer = [os.environ.get("REFERENCE_PYTHON", sys.executable), "-m", "mcp_server_fetch"]
    scratch = tempfile.TemporaryDirectory()
    copy = shutil.copy(product.__file__, scratch.name)
    subprocess.run([sys.executable, "-m", "py_compile", copy], check=True)  # as installing it would
    servers = {
        "ours": ([*OURS, "--stdio", *LOOPBACK], "web_fetch"),
        "ours, with -m": ([sys.executable, "-m", "web_search_mcp", "--stdio", *LOOPBACK], "web_fetch"),
        "mcp-server-fetch": ([*peer, "--ignore-robots-txt", "--allow-private-ips"], "fetch"),
    }
    servers |= {"previous": ([sys.executable, PREVIOUS, "--stdio", *LOOPBACK], "web_fetch")} if PREVIOUS else {}
    starts, fetches = {name: [] for name in servers}, {name: [] for name in servers}
    start = partial(Stdio, folder=scratch.name, PATH="")  # without node, the peer takes its faster way
    # They take turns, so that a change in the machine's load falls on all alike.
    for _, (name, (line, _)) in itertools.product(range(9), servers.items()):
        with start(line) as driver:
            starts[name].append((driver.start_ms, psutil.Process(driver.process.pid).memory_info().rss / 1e6))
    with contextlib.ExitStack() as stack:
        drivers = {name: stack.enter_context(start(line)) for name, (line, _) in servers.items()}
        for number, (name, (_, tool)) in itertools.product(range(len(pages)), servers.items()):
            arguments = {"url": f"{site.url}/{number}"}
            fetches[name].append(timed(drivers[name].ask, "tools/call", name=tool, arguments=arguments))
    figures = {name: [*map(median, zip(*starts[name])), median(fetches[name])] for name in servers}
    for name in servers.keys() - {"mcp-server-fetch"}:
        figures[f"ratio, {name}"] = [theirs / ours for ours, theirs in zip(figures[name], figures["mcp-server-fetch"])]
    show(
        "Over stdio, medians",
        [["", "start to tools/list, ms", "idle MB", "fetch, ms"], *([n, *row] for n, row in figures.items())],
    )
    show("On a page already read, and searches", rereading_costs(site, pages) + search_costs())


def rereading_costs(site, pages):
    titles = {f"{site.url}/{number}": product.extract(page.html).title for number, page in enumerate(pages)}
    with Stdio([*OURS, "--stdio", *LOOPBACK]) as driver:

        def is_long(url):
            return "Next part" in str(
                driver.ask("tools/call", name="web_fetch", arguments={"url": url, "max_length": 2000})
            )

        urls = list(filter(is_long, titles))
        before = site.requests
        times = {
            "next part, ms": [timed(driver.call, "web_fetch", url=url, start_index=1000) for url in urls],
            "query (the page's title), ms": [
                timed(driver.call, "web_fetch", url=url, query=titles[url]) for url in urls
            ],
            "first query without a match, ms": [
                timed(driver.call, "web_fetch", url=url, query="xyzzy") for url in urls
            ],
        }
    return [*([name, median(values)] for name, values in times.items()), ["downloads", site.requests - before]]


def engine_reply(name, urls):
    row = {"title": "Ferry times", "content": "The ferry leaves every hour from the pier. " * 6}
    rows = [row | {"url": url, "description": row["content"], "summary": row["content"]} for url in urls]
    data = {"type": "search", "results": rows, "web": {"results": rows}}
    in_mcp = {"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": json.dumps(data)}]}}
    return "application/json", json.dumps(in_mcp if name in ("exa", "parallel") else data).encode()


def search_costs():
    slow = Site(lambda request: time.sleep(1) or (HTML, b"<p>The ferry leaves every hour."))
    answer = engine_reply("searxng", [f"{slow.url}/{n}" for n in range(8)])
    engine = Site(lambda request: answer)
    with Stdio([*OURS, "--stdio", *LOOPBACK, "--searxng-url", engine.url]) as driver:
        whole = median(timed(driver.call, "web_search", query=f"ferry {n}") for n in range(200))
        full = timed(driver.call, "web_search", query="ferry", detail="full")
    return [["a whole search call, the engine's time included, ms", whole], ["detail=full, five hits of 1 s, ms", full]]


def kiwix_ranks(folder, entries):
    from test_web_search_mcp import png

    (folder / "icon.png").write_bytes(png(48, 48))
    archive = folder.with_suffix(".zim")
    line = f"zimwriterfs -w index.html -I icon.png -l eng -t M -d M -c M -p M -n m {folder} {archive}"
    subprocess.run(line.split(), check=True, capture_output=True)
    process, port = start_listener(["kiwix-serve", str(archive), "-i", "127.0.0.1", "-p"])
    with requests.Session() as session:
        for query, pages in entries:
            found = session.get(
                f"http://127.0.0.1:{port}/search", params={"format": "xml", "pattern": query, "pageLength": 10}
            )
            yield manuals.reciprocal_rank(re.findall("<link>(.*?)</link>", found.text.partition("<item>")[2]), pages)
    process.kill()


def build(folder):
    """Index a folder with the command. Gives a client for the index, the seconds taken and the peak MB."""
    path, started = f"{folder}.db", time.perf_counter()
    line, peak = [*OURS, "index", str(folder), "--index", path], 0
    process = psutil.Popen(line, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.05)
    return product.Client(product.Config(index=path)), time.perf_counter() - started, peak / 1e6


def index():
    rows = [["", "ours", "Kiwix", "less shortfall"]]
    with tempfile.TemporaryDirectory() as scratch:
        for manual in manuals.MANUALS:
            folder = Path(scratch, manual.replace(".", ""))
            entries = manuals.questions(manual, seed=2)  # tuned on seed 1
            manuals.copy_without_index(manual, folder)
            client = build(folder)[0]
            ours = mean(
                manuals.reciprocal_rank([hit.url for hit in client.search(q, 10)], pages) for q, pages in entries
            )
            theirs = mean(kiwix_ranks(folder, entries))
            rows.append([manual, ours, theirs, f"{1 - (1 - ours) / (1 - theirs):.0%}"])
        show("MRR@10 on 500 entries of each manual's own index", rows)


def answers(folder):
    with tempfile.TemporaryDirectory() as scratch:
        questions.make_man_pages(Path(scratch, "man"))
        client = build(Path(scratch, "man"))[0]
        rows = [["", "right page, MRR@10", "option shown", "characters", "in passages", "XQuAD", "worst language"]]
        for title, set_aside in (("tuned on", False), ("set aside", True)):
            tasks, found = questions.tasks(folder, set_aside), dict(questions.answers_found(folder, set_aside))
            on_tasks = [questions.right_page(client, tasks), *questions.option_shown(client, tasks)]
            on_tasks.append(questions.option_in_passages(client, Path(scratch, "man"), tasks))
            rows.append(
                [title, *on_tasks, mean(found.values()), f"{min(found.values()):.3f} ({min(found, key=found.get)})"]
            )
    show("Questions in plain words", rows)


def first_replies():
    rows = [["", "also", "answer shown", "characters", "median ms", "95th percentile"]]
    with tempfile.TemporaryDirectory() as scratch:
        halves = {"tuned on": questions.manual_questions(False), "set aside": questions.manual_questions(True)}
        path = f"{scratch}/manuals.db"
        product.Index(path).add(*sorted({row["folder"] for half in halves.values() for row in half}))
        for (title, half), with_also in itertools.product(halves.items(), (False, True)):
            with product.Client(product.Config(index=path)) as client:
                shown, sizes, times = zip(*questions.first_replies(client, half, with_also))
            slow = sorted(times)[len(times) * 95 // 100]
            rows.append([title, with_also, f"{sum(shown)} of {len(half)}", median(sizes), median(times), slow])
    show("Questions on five manuals in one index, by the first reply", rows)


def sources():
    rows = [["sources", "build, ms", "update, ms"]]
    for count in (50, 500):
        with tempfile.TemporaryDirectory() as scratch:
            paths = [Path(scratch, f"{number}.md") for number in range(count)]
            for path in paths:
                path.write_text(f"# Berth {path.stem}\n\nFerry {path.stem} leaves every hour.", encoding="utf-8")
            add = partial(product.Index(f"{scratch}/i.db").add, *map(str, paths))
            rows.append([count, timed(add), timed(add)])
    show("One small file for each source", rows)


def scale(samples):
    with tempfile.TemporaryDirectory() as scratch:
        index_scale(samples, Path(scratch))


def index_scale(samples, scratch):
    """Pages of real paragraphs, drawn at random; the queries are runs of one to five of their words."""
    chance = random.Random(1)
    paragraphs = [part for sample in samples for part in sample.content.split("\n\n") if 200 < len(part) < 2000]
    rows = [["pages", "build, s", "peak MB", "update, s", "search, median ms", "95th percentile"]]
    for count in (2000, 10_000, 100_000):
        (folder := scratch / str(count)).mkdir()
        for number in range(count):
            parts = [f"## {' '.join(part.split()[:4])}\n\n{part}" for part in chance.sample(paragraphs, 15)]
            (folder / f"{number}.md").write_text("\n\n".join(parts), encoding="utf-8")
        client, seconds, peak = build(folder)
        queries = [
            " ".join(part.split()[5 : 5 + chance.randint(1, 5)]) or "word" for part in chance.sample(paragraphs, 300)
        ]
        times = sorted(timed(client.search, query) for query in queries)
        rows.append([count, seconds, peak, build(folder)[1], median(times), times[len(times) * 95 // 100]])
    show("Index size", rows)


def through_each_interface(flags, tool, arguments):
    """The median ms of a call over stdio, HTTP, the command line and import. `arguments()` differs each time."""
    command, config = tool.removeprefix("web_"), product.config_from(product.parse_command_line(flags))

    def by_command(**given):
        first, *rest = given.items()
        options = [f"{product.flag_of(name)}={item}" for name, value in rest for item in product.listed(value)]
        subprocess.run([*OURS, command, first[1], *options, *flags], check=True, capture_output=True)

    with Stdio([*OURS, "--stdio", *flags]) as stdio, Http([*OURS, *flags]) as http, product.Client(config) as client:
        ways = [
            lambda **given: stdio.call(tool, **given),
            lambda **given: http.call(tool, **given),
            by_command,
            lambda **given: ask_tool(client, tool, **given),
        ]
        pause = 1.1 if "brave" in flags else 0  # so that pacing is not what is timed
        return [median(time.sleep(pause) or timed(way, **arguments()) for _ in range(3)) for way in ways]


def index_features(flags, folder):
    wordings = {"also": ["left join", "keep rows without a match", "null for missing rows"]}
    ways = {
        "also": lambda: {"query": f"outer join {next(serial)}", **wordings},
        "site: alone": lambda: {"query": f"site:{folder.as_uri()}/"},
    }
    return [[f"search index {name}", *through_each_interface(flags, "web_search", way)] for name, way in ways.items()]


def features():
    bodies = {
        "small": (HTML, (manuals.POSTGRES / "tutorial-join.html").read_bytes()),
        "large": (HTML, (manuals.PYTHON / "library" / "stdtypes.html").read_bytes()),
        "pdf-small": ("application/pdf", office.small_pdf()),
        "pdf-large": ("application/pdf", gzip.decompress(POLICY.read_bytes())),
        "docx-small": ("application/octet-stream", office.written(manuals.POSTGRES / "tutorial-join.html", "docx")),
        "docx-large": ("application/octet-stream", office.written(manuals.PYTHON / "library/stdtypes.html", "docx")),
        "xlsx-small": ("application/octet-stream", office.workbook(100)),
        "xlsx-large": ("application/octet-stream", office.workbook(20_000)),
    }
    site = Site(lambda request: bodies[request.path[1:].partition("?")[0]])
    rows = [["", "stdio", "HTTP", "CLI", "import"]]
    views = [{"format": name} for name in product.FORMATS] + [{"start_index": 900}, {"query": "join strings"}]
    views.append({"query": "join strings", "also": ["concatenate text", "combine rows"]})
    for name, view in [*itertools.product(("small", "large"), views), *((name, {}) for name in list(bodies)[2:])]:
        cached = view and "format" not in view

        def arguments(name=name, view=view, cached=cached):
            return {"url": f"{site.url}/{name}?{0 if cached else next(serial)}", **view}

        rows.append([f"fetch {name} {view or ''}", *through_each_interface(LOOPBACK, "web_fetch", arguments)])
    os.environ.update({product.variable_of(row.KEY): "bench-key" for row in product.PROVIDERS.values() if row.KEY})
    searches = {}
    for name, row in list(product.PROVIDERS.items())[1:]:  # all but the index
        engine = Site(
            lambda request, name=name: engine_reply(name, [f"{site.url}/small?{next(serial)}" for _ in range(8)])
        )
        searches[name] = [
            "--providers",
            name,
            product.flag_of(row.ENDPOINT),
            engine.url + "/?q={searchTerms}" * (name == "search-url"),
        ]
    with tempfile.TemporaryDirectory() as scratch:
        manuals.copy_without_index("postgresql-doc-15", Path(scratch, "docs"))
        searches["index"] = ["--index", build(Path(scratch, "docs"))[0].config.index[0]]
        for name, detail in [*((name, "summary") for name in searches), ("searxng", "full"), ("index", "full")]:

            def arguments(detail=detail):
                return {"query": f"outer join {next(serial)}", "detail": detail}

            rows.append(
                [f"search {name} {detail}", *through_each_interface(searches[name] + LOOPBACK, "web_search", arguments)]
            )
        rows += index_features(searches["index"], Path(scratch, "docs"))
    show("Each feature, median ms (small: 11 KB, large: 700 KB)", rows)


def main(folder, *names):
    def on_samples(part):
        part(list(wcxb.samples(Path(folder, "wcxb"))))

    parts = {part.__name__: partial(on_samples, part) for part in (extraction, whole, server, scale)}
    parts |= {part.__name__: part for part in (index, first_replies, sources, features)}
    parts["news"] = partial(news, Path(folder, "news-and-languages"))
    parts["answers"] = partial(answers, Path(folder, "questions"))
    parts["office"] = office.compare
    for name in names or parts:
        parts[name]()


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
