"""HTTP servers on loopback that stand between the tools and MinIO."""

import http.client
import http.server
import threading
from contextlib import contextmanager


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serve(handle):
    """Yields the URL of a server that calls `handle(request, body)` for each request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def dispatch(self):
            handle(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = dispatch

        def reply(self, status, body=b"", headers=()):
            self.send_response_only(status)
            for name, value in dict(headers or {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def forward(store, request, body):
    """Sends the request to MinIO, and returns the status, body and headers of its response."""
    connection = http.client.HTTPConnection("127.0.0.1", store.port)
    connection.request(request.command, request.path, body, dict(request.headers))
    response = connection.getresponse()
    content, headers = response.read(), dict(response.getheaders())
    connection.close()
    if headers.pop("Transfer-Encoding", None):
        headers["Content-Length"] = str(len(content))
    return response.status, content, headers
