"""A real HTTP server on loopback that serves a directory by ranges, and can inject failures."""

import multiprocessing
import re
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace


def _serve(path, faults, sent, connection):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            file = Path(path).with_name(self.path.split("?")[0].split("/")[-1] or "none")
            if faults["authorization"] not in (None, self.headers.get("Authorization", "")):
                return self.send_error(401)
            if not file.is_file():
                return self.send_error(404)
            requests.append(file)
            number, content = requests.count(file), file.read_bytes()
            fault = faults.get(number) if file == Path(path) else faults.get((file.suffix, number))
            if fault == "busy":
                return self.send_error(503)
            if faults.get("stall from", number + 1) <= number:
                sent.value = -1
                time.sleep(300)
            requested_range = re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            start, last = (
                map(int, requested_range.groups()) if requested_range else (0, len(content))
            )
            body = content[start : last + 1]
            self.send_response(206 if requested_range else 200)
            self.send_header("Accept-Ranges", "bytes")
            self.send_header("Content-Length", len(body))
            if requested_range:
                self.send_header(
                    "Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(content)}"
                )
            self.end_headers()
            if self.command == "GET":
                with sent.get_lock():
                    sent.value += len(body)
                self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    connection.send(server.server_port)
    server.serve_forever()


@contextmanager
def serve_file(path, failing=(), **faults):
    """Yields `.host`, `.url` and `.sent.value`, in bytes.

    `failing` and `cut` number the requests, from 1, that get a 503 or half an answer; for another
    file of the directory, as (suffix, number). From the request `stall` on, `.sent.value` is -1.
    With `authorization`, a request gets a 401 unless that header has this value.
    """
    planned = dict.fromkeys(failing, "busy") | dict.fromkeys(faults.get("cut", ()), "cut")
    planned |= {"stall from": faults["stall"]} if "stall" in faults else {}
    planned["authorization"] = faults.get("authorization")
    # A process of its own, because GDAL holds the interpreter lock during some requests.
    context = multiprocessing.get_context("spawn")
    sent, (parent_connection, child_connection) = context.Value("q"), context.Pipe()
    process = context.Process(target=_serve, args=(str(path), planned, sent, child_connection))
    process.start()
    try:
        assert parent_connection.poll(60), "the server did not start"
        host = f"127.0.0.1:{parent_connection.recv()}"
        yield SimpleNamespace(host=host, url=f"http://{host}/{Path(path).name}", sent=sent)
    finally:
        process.kill()
        process.join()
