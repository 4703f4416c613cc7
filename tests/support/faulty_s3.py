"""A proxy on loopback that passes requests to a real S3 server, and makes chosen ones go wrong."""

import http.client
import re
import sys
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


@dataclass
class Rule:
    """The next `times` requests whose "METHOD /path?query" has the pattern go to `action`, and are kept in `fired`."""

    pattern: str
    action: Callable
    times: float = 1
    fired: list = field(default_factory=list)


class Proxy(ThreadingHTTPServer):
    daemon_threads, request_queue_size = True, 128

    def __init__(self, port, upstream_port):
        super().__init__(("127.0.0.1", port), Exchange)
        self.upstream_port, self.rules, self.seen, self.lock = upstream_port, [], [], threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def on(self, pattern, action, times=1):
        self.rules.append(rule := Rule(pattern, action, times))
        return rule

    def rule_for(self, line):
        with self.lock:
            self.seen.append(line)
            for rule in self.rules:
                if len(rule.fired) < rule.times and re.search(rule.pattern, line):
                    rule.fired.append(line)
                    return rule
        return None

    def handle_error(self, request, client_address):
        """Clients are killed in mid-request all the time."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class Exchange(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def serve(self):
        length = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(length)
        if len(self.body) < length:
            raise ConnectionError("The client has gone.")
        rule = self.server.rule_for(f"{self.command} {unquote(self.path)}")
        rule.action(self) if rule else self.answer(*self.forward())

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = serve

    def forward(self):
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream_port, timeout=60)) as upstream:
            upstream.request(self.command, self.path, self.body, headers)
            response = upstream.getresponse()
            return response.status, dict(response.getheaders()), response.read()

    def answer(self, status, headers, body, sent=None):
        self.send_response_only(status)
        headers = {name.lower(): value for name, value in headers.items()}
        headers |= {} if self.command == "HEAD" else {"content-length": str(len(body))}
        for name in headers.keys() - {"connection", "transfer-encoding"}:
            self.send_header(name, headers[name])
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body[:sent])

    def log_message(self, *arguments):
        pass


def failing(status, code):
    body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
    return lambda exchange: exchange.answer(status, {"Content-Length": "0"}, body)


def never_answering(exchange):
    """Until the client gives up."""
    exchange.rfile.read(1)
    exchange.close_connection = True


def losing_the_answer(exchange):
    exchange.forward()
    exchange.close_connection = True


def cutting_the_answer(exchange):
    status, headers, body = exchange.forward()
    exchange.answer(status, headers, body, sent=len(body) // 2)
    exchange.close_connection = True


def ignoring_conditions(exchange):
    del exchange.headers["If-None-Match"]
    exchange.answer(*exchange.forward())


def and_then(deed):
    """The deed gets the object's bucket and key once the server has answered, and before the client knows."""

    def action(exchange):
        answer = exchange.forward()
        deed(unquote(exchange.path).partition("?")[0].lstrip("/"))
        exchange.answer(*answer)

    return action


def torn(content):
    return content[: len(content) // 2]


def flipped(content):
    return content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
