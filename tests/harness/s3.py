"""A small S3 on loopback, which checks signatures and can be made to fail."""

import hashlib
import hmac
import http.server
import re
import threading
import time
import urllib.parse
from xml.sax.saxutils import escape

KEY, SECRET, TOKEN = "AKIDOFTHETEST", "s3cret/of+the:test", "t0ken-of-the-test"


class S3(http.server.ThreadingHTTPServer):
    """With a `status` it refuses all, and repeats the request's headers, as S3 may."""

    daemon_threads = True

    def __init__(self, monkeypatch):
        self.objects, self.status, self.delay = {}, None, 0
        self.is_read_only = False
        super().__init__(("127.0.0.1", 0), _Handler)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{self.server_port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        monkeypatch.setenv("AWS_SESSION_TOKEN", TOKEN)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.socket.close()

    def handle_error(self, request, client_address):
        """A client that has given up."""


def _quoted(text, safe=""):
    return urllib.parse.quote(text, safe=safe)


class _Handler(http.server.BaseHTTPRequestHandler):
    def is_signed(self, path, query, body):
        """By Amazon's description of Signature Version 4."""
        pattern = r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
        key, scope, names, signature = re.fullmatch(pattern, self.headers["Authorization"]).groups()
        request = [
            self.command,
            _quoted(path, "/"),
            "&".join(f"{name}={_quoted(value)}" for name, value in sorted(query.items())),
            "".join(f"{name}:{self.headers[name]}\n" for name in names.split(";")),
            names,
            hashlib.sha256(body).hexdigest(),
        ]
        digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
        signed = "\n".join(["AWS4-HMAC-SHA256", self.headers["X-Amz-Date"], scope, digest])
        mac = f"AWS4{SECRET}".encode()
        for part in (*scope.split("/"), signed):
            mac = hmac.digest(mac, part.encode(), "sha256")
        return (key, mac.hex()) == (KEY, signature) and "x-amz-security-token" in names

    def listing(self, bucket, query):
        """Its pages are short, so that every listing has several."""
        prefix = bucket + query["prefix"]
        rests = [key[len(prefix) :] for key in list(self.server.objects) if key.startswith(prefix)]
        names = sorted({"".join(rest.partition("/")[:2]) for rest in rests})
        names = [name for name in names if name > query.get("continuation-token", "")]
        xml = f"<ListBucketResult><Prefix>{escape(query['prefix'])}</Prefix>"
        for name in names[:2]:
            outer, inner = ("CommonPrefixes", "Prefix") if name[-1] == "/" else ("Contents", "Key")
            xml += f"<{outer}><{inner}>{escape(query['prefix'] + name)}</{inner}></{outer}>"
        if names[2:]:
            xml += f"<NextContinuationToken>{names[1]}</NextContinuationToken>"
        return xml + "</ListBucketResult>"

    def answer(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        path, query = urllib.parse.unquote(path), dict(urllib.parse.parse_qsl(query, True))
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        time.sleep(server.delay)
        is_allowed = self.command == "GET" or not server.is_read_only
        if server.status or not is_allowed or not self.is_signed(path, query, body):
            headers = " ".join(self.headers.values())
            return server.status or 403, f"<Error><Code>Refused</Code>{headers}</Error>".encode()
        if self.command == "PUT":
            server.objects[path] = body
        elif self.command == "DELETE":
            server.objects.pop(path, None)
        elif query:
            return 200, self.listing(path, query).encode()
        else:
            return (200, server.objects[path]) if path in server.objects else (404, b"")
        return 200, b""

    def do_GET(self):
        status, body = self.answer()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_PUT = do_DELETE = do_GET

    def log_message(self, *arguments):
        pass
