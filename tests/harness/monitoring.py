"""Prometheus and Alertmanager with the shipped configuration, and a webhook, all on loopback."""

import contextlib
import http.server
import json
import re
import shutil
import subprocess
import threading
import time
import urllib.parse

from harness import ROOT, eventually, needs
from harness.daemon import get

SHIPPED = ROOT / "deploy/prometheus"
ALERTMANAGER = shutil.which("prometheus-alertmanager") or "alertmanager"
needs_monitoring = needs("prometheus", "promtool", ALERTMANAGER)


class Receiver(http.server.ThreadingHTTPServer):
    """Keeps the JSON that it accepts. It first answers with each of `statuses`.

    As a proxy it passes nothing on, but answers for every host; for HTTPS, with the context `tls`.
    """

    def __init__(self, statuses=(), tls=None):
        self.statuses, self.posts, self.requests, self.logins = list(statuses), [], [], set()
        self.tls, self.lock, self.arrivals, self.retry_after = tls, threading.Lock(), [], None
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def timed(self, path):
        """What it has accepted at that path, each with its time."""
        pairs = zip(list(self.arrivals), self.posts, strict=False)
        return [(at, post) for (at, where), post in pairs if where == path]

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.logins.add(self.headers["Proxy-Authorization"])
        self.send_response(200 if self.server.tls else 403)
        self.end_headers()
        if self.server.tls:
            with self.server.tls.wrap_socket(self.connection, server_side=True) as tunnel:
                _Handler(tunnel, self.client_address, self.server)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            status = self.server.statuses.pop(0) if self.server.statuses else 200
            self.server.requests.append((self.path, self.headers["Authorization"]))
            if status == 200:
                self.server.posts.append(body)
                self.server.arrivals.append((time.time(), self.path))
        self.send_response(status)
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def _server(program, name, folder, changes, *flags):
    config = (SHIPPED / f"{name}.yml").read_text()
    for old, new in changes.items():
        assert old in config
        config = config.replace(old, new)
    (folder / f"{name}.yml").write_text(config)
    log = folder / f"{name}.log"
    command = [program, f"--config.file={folder}/{name}.yml", "--web.listen-address=127.0.0.1:0"]
    with log.open("w") as file, subprocess.Popen([*command, *flags], stderr=file) as process:
        try:
            listening = r'"Listening on" .*address=(\S+)'
            address = eventually(lambda: re.search(listening, log.read_text()), 60)[1]
            eventually(lambda: name != "prometheus" or "ready to receive" in log.read_text(), 60)
            yield address
        finally:
            process.kill()


def alertmanager(folder, receiver, changes=(), as_shipped=False):
    """Yields its address. Unless `as_shipped`, warnings wait no longer than pages do."""
    faster = (
        {} if as_shipped else {"wait: 40s": "wait: 7s", "val: 5m": "val: 1s", "val: 5s": "val: 1s"}
    )
    changes = {"http://127.0.0.1:5001": receiver.url, **faster, **dict(changes)}
    flags = [f"--storage.path={folder}/alertmanager", "--cluster.listen-address="]
    return _server(ALERTMANAGER, "alertmanager", folder, changes, *flags)


class Prometheus:
    def __init__(self, address):
        self.address = address

    def ask(self, path, **query):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(query)}"
        return json.loads(get(url))["data"]

    def values(self, query):
        return [float(each["value"][1]) for each in self.ask("query", query=query)["result"]]


@contextlib.contextmanager
def prometheus(folder, daemons, alertmanager=None, as_shipped=False):
    """It has scraped the daemons once. Unless `as_shipped`, it does so every second."""
    faster = {} if as_shipped else {"val: 15s": "val: 1s", "val: 5s": "val: 1s"}
    changes = {
        '["127.0.0.1:19470"]': json.dumps([daemon.http for daemon in daemons]),
        '["127.0.0.1:9093"]': json.dumps([alertmanager] if alertmanager else []),
        **faster,
    }
    for rules in ("alerts.yml", "recording.yml"):
        text = (SHIPPED / rules).read_text()
        (folder / rules).write_text(text if as_shipped else text.replace("val: 5s", "val: 1s"))
    storage = f"--storage.tsdb.path={folder}/tsdb"
    with _server("prometheus", "prometheus", folder, changes, storage) as address:
        server = Prometheus(address)
        eventually(lambda: server.values("up") == [1] * len(daemons), 60)
        yield server
