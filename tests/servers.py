"""An HTTP server on loopback, whose answers a test decides."""

import contextlib
import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def serving(answer):
    """Yield the address. `answer(path, body, headers)` returns a status, and JSON values, a text or an iterator
    of bytes, which are sent as they come."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            has_lines = self.headers.get("Content-Type") == "application/x-ndjson"
            body = [*map(json.loads, body.splitlines())] if has_lines else json.loads(body or "null")
            status, content = answer(self.path, body, self.headers)
            is_text = isinstance(content, str)
            with contextlib.suppress(ConnectionError):  # the client may have given up
                self.send_response(status)
                self.send_header("Content-Type", "text/plain" if is_text else "application/json")
                if status == 404 and self.path.startswith("/api/models/"):
                    self.send_header("X-Error-Code", "RepoNotFound")
                self.send_header("retry-after-ms", "1")
                if not isinstance(content, Iterator):
                    encoded = (content if is_text else json.dumps(content)).encode()
                    self.send_header("Content-Length", str(len(encoded)))
                    content = [encoded]
                self.end_headers()
                self.wfile.writelines(content)

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
