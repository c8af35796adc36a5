"""Fuzzes the hand-written parsers for crashes and slow inputs. Needs atheris. What it finds belongs in the tests.

python .ci/fuzz.py html|wire -max_total_time=60 -timeout=2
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
        product.render_part(page, "web_fetch", {"url": "u#a", "max_length": 50}, 500).encode()


def wire(data):
    """The same bytes as a JSON-RPC line, a chunked body, a download, robots.txt and each provider's reply."""
    exchange, query = SERVER.receive(data, product.Peer("")), product.Query("x")
    json.loads(product.encode(exchange.reply()))
    SERVER.running.clear()  # the calls are not run
    with contextlib.suppress(product.HttpRefusal):
        product.read_body(io.BytesIO(data), {"transfer-encoding": "chunked"})
    product.Robots(data.decode("latin-1")).allows("http://h.example/a")
    response, config = product.Response("http://h.example/", 200, {}, data), SERVER.client.config
    with contextlib.suppress(product.WebSearchError):
        product.next_hop(response)
        product.read_response(response, product.View(), product.Deadline())
    for name, row in product.PROVIDERS.items():
        with contextlib.suppress(product.WebSearchError):
            product.render_results(
                product.tidy(row.parse(response, config, query), name, "", query, config), 900
            ).encode()


SEEDS = {
    html: [text.encode() for text in [*tests.MARKDOWN, *tests.HOSTILE]],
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
    target, corpus = {"html": html, "wire": wire}[sys.argv[1]], tempfile.mkdtemp()
    for number, seed in enumerate(SEEDS[target]):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup([sys.argv[0], corpus, f"-artifact_prefix={corpus}/", *sys.argv[2:]], target)
    atheris.Fuzz()
