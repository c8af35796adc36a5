"""Puts the HTTP server under load and faults, on loopback and bounded in count. Fails if a bound is broken.

python .ci/load.py [CALLS]    (needs psutil and the tests' packages)
"""

import contextlib
import gzip
import random
import socket
import struct
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import office
import psutil
from rig import LOOPBACK, OURS, Http, Site, show, timed

import web_search_mcp as product

PARAGRAPH = b"<p>" + b"The ferry leaves every hour, and <b>tickets</b> are sold on board. " * 6 + b"</p>\n"
DOCUMENT = office.workbook(50)
PDF = office.small_pdf()
SOAK_CALLS = int(sys.argv[1]) if sys.argv[1:] else 20_000
MIX = {"good": 30, "pdf": 10, "office": 10, "search": 10, "reset": 15, "stall": 8, "cancel": 8, "vanish": 8, "bomb": 1}
MIX["cut-pdf"] = 2
BOMB = gzip.compress(bytes(30 * product.MB))


@contextlib.contextmanager
def watching(server):
    """Yields a list that fills with the server's memory in MB and the ms that a ping took."""
    seen, done, process = [], threading.Event(), psutil.Process(server.process.pid)

    def watch():
        while not done.wait(0.05):
            seen.append((process.memory_info().rss / 1e6, timed(server.ask, "ping")))

    with ThreadPoolExecutor() as pool:
        watcher = pool.submit(watch)
        try:
            yield seen
        finally:
            done.set()
        watcher.result()


def many_clients(server):
    site = Site(
        lambda request: time.sleep(0.2) or ("text/html", f"<h1>Page {request.path}.</h1>".encode() + PARAGRAPH * 50)
    )

    def right(number):
        return f"# Page /{number}." in server.call("web_fetch", url=f"{site.url}/{number}")

    with watching(server) as seen, ThreadPoolExecutor(200) as pool:
        started, good = time.monotonic(), sum(pool.map(right, range(2000)))
    peak = max(seen)[0]
    show("200 clients, 2,000 fetches", [["right", good], ["seconds", time.monotonic() - started], ["peak MB", peak]])
    assert good == 2000 and peak < 200


def many_pdfs(server):
    site, process, seen = Site(faulty), psutil.Process(server.process.pid), []
    with ThreadPoolExecutor(100) as pool:
        started = time.monotonic()
        calls = [pool.submit(server.call, "web_fetch", url=f"{site.url}/pdf?{number}") for number in range(300)]
        while wait(calls, 0.05).not_done:
            seen.append(len(process.children()))
    good, seconds = sum("Tide table 4" in call.result() for call in calls), time.monotonic() - started
    show("100 clients, 300 PDFs", [["right", good], ["seconds", seconds], ["most child processes", max(seen)]])
    assert good == 300
    assert max(seen) <= product.PDF_CHILDREN + 1


def large_pages(server):
    body = PARAGRAPH * (product.MAX_DOWNLOAD // len(PARAGRAPH))
    site = Site(lambda request: ("text/html", body))

    def is_read(number):
        arguments = {"url": f"{site.url}/{number}", "timeout": 120}
        answer = str(server.ask("tools/call", name="web_fetch", arguments=arguments))
        assert "Next part" in answer or "Timed out" in answer
        return "Next part" in answer

    with watching(server) as seen, ThreadPoolExecutor(12) as pool:
        good = sum(pool.map(is_read, range(12)))
    peak, pings = max(seen)[0], sorted(ping for _, ping in seen)
    rows = [["read", good], ["peak MB", peak], ["median ping, ms", pings[len(pings) // 2]], ["slowest", pings[-1]]]
    show("12 pages of 20 MB at once", rows)
    assert good == 12
    assert peak < 1000


def faulty(request):
    kind, link = request.path[1:].partition("?")[0], request.connection
    if kind == "good":
        return "text/html", PARAGRAPH * 5
    if kind == "office":
        return "application/octet-stream", DOCUMENT
    if kind in ("pdf", "cut-pdf"):
        return "application/pdf", PDF if kind == "pdf" else PDF[:60]
    if kind == "bomb":
        link.sendall(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + BOMB)
    elif kind == "reset":
        link.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\npart")
        link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    else:
        link.settimeout(30)
        link.recv(1)
    return None


def mixed_call(server, site, number):
    (kind,) = random.Random(number).choices(list(MIX), MIX.values())
    arguments = {"url": f"{site.url}/{kind}?{number % 300}", "fresh": True, "timeout": 0.05 if kind == "stall" else 20}
    if kind == "search":
        assert "paid in full" in server.call("web_search", query=f"order {number % 50} paid")
        return
    if kind not in ("cancel", "vanish"):
        result = server.ask("tools/call", name="web_fetch", arguments=arguments)
        assert result["isError"] == (kind not in ("good", "pdf", "office")), (kind, result)
        return
    params, headers = {"name": "web_fetch", "arguments": arguments}, {"Mcp-Session-Id": str(number)}
    if kind == "vanish":
        params["_meta"] = {product.META + "protocolVersion": product.MODERN, product.META + "clientCapabilities": {}}
        headers = {"MCP-Protocol-Version": product.MODERN, "Mcp-Method": "tools/call", "Mcp-Name": "web_fetch"}
    with contextlib.closing(server.connect()) as link:
        server.post({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}, link, **headers)
        time.sleep(0.1)
        if kind == "cancel":
            notice = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
            server.post(notice, **headers).getresponse().read()
            link.getresponse().read()


def soak(server):
    site, process = Site(faulty), psutil.Process(server.process.pid)
    rows = [["after", "threads", "descriptors", "children", "MB with them"]]
    for calls in (range(2000), range(2000, 2000 + SOAK_CALLS)):  # the first round loads packages and fills the cache
        with ThreadPoolExecutor(40) as pool:
            list(pool.map(lambda number: mixed_call(server, site, number), calls))
        time.sleep(2)
        children = process.children()
        memory = sum(each.memory_info().rss for each in [process, *children]) / 1e6
        rows.append([f"{len(calls):,} calls", process.num_threads(), process.num_fds(), len(children), memory])
    show("Pages, PDFs, workbooks, index searches, stalls, resets, bombs, cancellations and clients that vanish", rows)
    assert rows[2][1:4] == rows[1][1:4] and rows[2][4] < rows[1][4] + 50


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "orders.xlsx").write_bytes(DOCUMENT)
        product.Index(f"{scratch}/i.db").add(f"{scratch}/orders.xlsx")
        for trial in (many_clients, many_pdfs, soak, large_pages):
            with Http([*OURS, *LOOPBACK, "--index", f"{scratch}/i.db"]) as fresh_server:
                trial(fresh_server)
