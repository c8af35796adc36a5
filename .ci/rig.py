"""What the benchmarks share: a loopback site, and drivers for MCP servers."""

import http.client
import http.server
import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OURS = [sys.executable, str(ROOT / "web_search_mcp.py")]
LOOPBACK = ["--allow-private", "127.0.0.1"]
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
sys.path.insert(0, str(ROOT))


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests += 1
        answer = self.server.route(self)
        if answer is None:  # the route has used the socket itself
            self.close_connection = True
            return
        head = f"HTTP/1.1 200 OK\r\nContent-Type: {answer[0]}\r\nContent-Length: {len(answer[1])}\r\n\r\n"
        self.wfile.write(head.encode() + answer[1])

    do_POST = do_GET


class Site(http.server.ThreadingHTTPServer):
    """`route(handler)` gives a content type and a body."""

    request_queue_size = 1024

    def __init__(self, route):
        super().__init__(("127.0.0.1", 0), Handler)
        self.route, self.requests, self.url = route, 0, f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        pass


def timed(work, *arguments, **options):
    """Milliseconds taken."""
    started = time.perf_counter()
    work(*arguments, **options)
    return (time.perf_counter() - started) * 1000


def ask_tool(client, name, **arguments):
    """A tool's text, from this process."""
    import web_search_mcp as product

    tool = product.TOOLS[name]
    return tool.run(tool.read(arguments), product.Context(client, product.Deadline()))[0]


def start_listener(line):
    """Start a program whose last argument is a port, on a free one, and wait for it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen([*line, str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    for _ in range(500):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return process, port
        time.sleep(0.02)
    raise SystemExit(f"{line[0]} did not start")


class Driver:
    def ask(self, method, **params):
        return self.exchange({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})["result"]

    def call(self, name, **arguments):
        result = self.ask("tools/call", name=name, arguments=arguments)
        if result.get("isError"):
            raise RuntimeError(result["content"][0]["text"])
        return result["content"][0]["text"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


class Stdio(Driver):
    def __init__(self, line, folder=None, **variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        started = time.perf_counter()
        self.process = subprocess.Popen(line, cwd=folder, env=os.environ | variables, **pipes)
        self.ask("initialize", **HELLO)
        self.process.stdin.write(b'{"jsonrpc":"2.0","method":"notifications/initialized"}\n')
        self.ask("tools/list")
        self.start_ms = (time.perf_counter() - started) * 1000

    def exchange(self, message):
        self.process.stdin.write(json.dumps(message).encode() + b"\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())


class Http(Driver):
    """Keeps one connection for each thread."""

    def __init__(self, line):
        self.process, self.port = start_listener([*line, "--port"])
        self.local = threading.local()

    def post(self, message, link=None, **headers):
        link = link or vars(self.local).setdefault("link", self.connect())
        link.request("POST", "/mcp", json.dumps(message), {"Content-Type": "application/json", **headers})
        return link

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=150)

    def exchange(self, message):
        return json.loads(self.post(message).getresponse().read())


def spelled(cell):
    return format(cell, ".3g" if cell < 100 else ".0f") if isinstance(cell, float) else str(cell)


def show(title, rows):
    print(f"\n{title}")
    cells = [list(map(spelled, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)), flush=True)
