"""Stands before Lepton's API, records each request, and injects faults: UPSTREAM LOG FAULT..."""

import collections
import contextlib
import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3

upstream, log, *faults = sys.argv[1:]
seen, lock = collections.Counter(), threading.Lock()


def fault_for(method, route):
    seen[method, route] += 1
    count = seen[method, route]
    if (method, route) == ("POST", "/jobs"):
        return {"lost-reply": {1: 429, 2: "lose"}, "failed-create": {1: 503}}.get(faults[0], {}).get(count)
    if (method, route) == ("GET", "/jobs") and "empty-pages" in faults and count <= 3:
        return "empty"
    if route == "/logs" and "no-history" in faults:
        return 404
    return {1: 429, 2: 502}.get(count % 7) if "flaky" in faults else None


class Proxy(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = self.path.partition("?")[0].removeprefix("/lepton")
        with lock, open(log, "a") as file:
            fault = fault_for(self.command, route)
            asked = {"method": self.command, "route": route, "body": json.loads(body or "null"), "fault": fault}
            print(json.dumps(asked), file=file)
        if fault == "empty":
            return self.answer(200, [b'{"jobs": []}'])
        if isinstance(fault, int):
            return self.answer(fault, [b"injected"])
        headers = {name: self.headers[name] for name in ("Authorization", "Content-Type") if name in self.headers}
        options = {"body": body, "headers": headers, "retries": False, "preload_content": False}
        response = urllib3.request(self.command, upstream + self.path, timeout=None, **options)
        return None if fault == "lose" else self.answer(response.status, response.stream())

    def answer(self, status, chunks):
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for chunk in chunks:
                # Within each "é", with a pause so that the halves arrive apart.
                first, *others = chunk.split(b"\xa9")
                self.wfile.write(first)
                for piece in others:
                    time.sleep(0.02)
                    self.wfile.write(b"\xa9" + piece)

    do_GET = do_POST = do_PATCH = do_DELETE = relay

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Proxy)
print(server.server_port, flush=True)
server.serve_forever()
