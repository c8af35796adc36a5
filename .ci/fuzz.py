"""Fuzzes the hand-written parsers for crashes and slow inputs. Needs atheris. What it finds belongs in the tests.

python .ci/fuzz.py html|office|wire -max_total_time=60 -timeout=2
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
with atheris.instrument_imports(include=["web_search_mcp"]):
    import web_search_mcp as product

import test_web_search_mcp as tests  # noqa: E402

SERVER = product.Server(product.Client(product.Config(providers=[lambda query, count: []])))


def html(data):
    for format in ("markdown", "text"):
        page = product.extract(data.decode("utf-8", "replace"), "https://h.example/", format, len(data) % 2 == 0)
        product.passages(page, "a b_c 日志")
        product.render_part(page, "web_fetch", {"url": "u#a", "max_length": 50}, 2000).encode()


def wire(data):
    """The same bytes as a JSON-RPC line, a chunked body, a download, robots.txt and each provider's reply."""
    exchange = SERVER.receive(data, product.Peer(""))
    json.loads(product.encode(exchange.reply()))
    SERVER.running.clear()  # the calls are not run
    with contextlib.suppress(product.HttpRefusal):
        product.read_body(io.BytesIO(data), {"transfer-encoding": "chunked"})
    product.Robots(data.decode("latin-1")).allows("http://h.example/a")
    response = product.Response("http://h.example/", 200, {}, data)
    with contextlib.suppress(product.WebSearchError):
        product.refresh_target(response)
        product.extract(data)
    config = product.Config(search_url="h/{searchTerms}", searxng_url="h", brave_api_key="k", deepseek_api_key="k")
    for kind in list(product.PROVIDERS.values())[1:]:  # all but the index
        provider = kind(config, SERVER.client.network)
        provider.call = lambda *_: response
        with contextlib.suppress(product.WebSearchError):
            product.render_results(provider.search(product.Query("x"), "", product.Deadline()), 900).encode()


def office(data):
    """The same XML as the body of each kind of Office file, and the same bytes as each other kind of document."""
    xml = data.decode("utf-8", "replace")
    slides = tests.office("presentationml", '<sldIdLst><sldId r:id="a"/></sldIdLst>', a=xml)
    files = [tests.word_file(xml), tests.workbook(xml), tests.workbook("<row><c><v>-1.5</v></c></row>", xml), slides]
    for name, body in [*(("a", file) for file in [*files, tests.open_sheet(xml)]), ("a.eml", data), ("a.ipynb", data)]:
        with contextlib.suppress(product.WebSearchError):
            product.extract(body, name).content.encode()


SEEDS = {
    html: [text.encode() for text in [*tests.MARKDOWN, *tests.HOSTILE]],
    office: [
        *(xml.encode() for xml, _ in tests.WORD.values()),
        tests.MILLION_ROWS.format("").encode(),
        b'<row r="2"><c r="B2" t="inlineStr"><is><t>a</t></is></c></row><mergeCell ref="B2:B3"/>',
        b'#,##0.00 [$x-1];("a"0%)',
        b"To: a\nContent-Type: text/html\n\n<p>b",
        b'{"cells": [{"cell_type": "code", "source": "a", "outputs": [{"text": "b"}]}]}',
    ],
    wire: [
        *(answer[2] for answer, _ in tests.OWN_FAULTS.values()),
        tests.fake_feed(None, tests.HITS)[2],
        tests.tool_reply('{"results":[{"url":"http://a.b/?c","title":"<b>d</b>","publishedDate":"2026-03-01"}]}')[2],
        b'{"results":[{"url":"http://a.b/","date":"2026-02-28T16:00:00+00:00","rerank_score":1}]}',
        json.dumps(tests.modern(tests.call("web_search", query="x"))).encode(),
        b"3;x\r\nabc\r\n0\r\n\r\n",
        b"User-agent: *\nDisallow: /*a$",
        b"<html><meta charset=gbk><meta http-equiv=refresh content='0;url=a'>",
        tests.png(1, 1),
    ],
}

if __name__ == "__main__":
    target, corpus = {"html": html, "office": office, "wire": wire}[sys.argv[1]], tempfile.mkdtemp()
    for number, seed in enumerate(SEEDS[target]):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup([sys.argv[0], corpus, f"-artifact_prefix={corpus}/", *sys.argv[2:]], target)
    atheris.Fuzz()
