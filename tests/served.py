"""An OpenAI-compatible endpoint on this machine, whose replies a test writes."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"key": self.headers["Authorization"]})
        texts = [m["content"] for m in request["messages"] if m["role"] != "system"]
        reply = "OK" if texts[0].endswith("the word OK.") else self.server.script(*texts)
        content, reason = reply if isinstance(reply, tuple) else (reply, "stop")
        choice = {"message": {"content": content}, "finish_reason": reason}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def serving(script):
    """`script(*the chat's texts)` gives the content, or (the content, the finish reason)."""
    pytest.importorskip("openai")
    with pytest.MonkeyPatch.context() as patch, Server(("127.0.0.1", 0), Handler) as server:
        patch.setenv("no_proxy", "127.0.0.1")
        server.script, server.requests = script, []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.002,)).start()
        try:
            yield server
        finally:
            server.shutdown()
