"""A fake OpenAI-compatible endpoint on loopback. Its summary of a text is the text's first three words."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def get_first_words(text):
    return " ".join(text.split()[:3])


class FakeTeacherServer(ThreadingHTTPServer):
    """`override_response(text, attempt)` returns an HTTP error status, (status, message), choice fields, or None."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.override_response = lambda text, attempt: None
        self.attempt_counts = Counter()  # requests per text
        self.success_counts = Counter()  # HTTP 200 responses per text
        self.requests = []
        self.authorization_headers = set()
        self.request_headers = []
        self.rejected_parameters = {}  # name -> message of the HTTP 400 response
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception_info):
        self.shutdown()
        super().__exit__(*exception_info)

    def handle_error(self, request, client_address):
        """Ignores the broken connection of a client that has timed out."""


class _RequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = request["messages"][-1]["content"].split("\n\n", 1)[-1]
        authorization = self.headers["Authorization"]
        server.requests.append(request)
        server.authorization_headers.add(authorization)
        server.request_headers.append(dict(self.headers))
        for name, error_message in server.rejected_parameters.items():
            if name in request:
                return self._send_json(400, {"error": {"message": error_message}})
        server.attempt_counts[text] += 1
        override = server.override_response(text, server.attempt_counts[text]) or {}
        if isinstance(override, dict):
            server.success_counts[text] += 1
            message = {"role": "assistant", "content": get_first_words(text)}
            self._send_json(200, {"choices": [{"index": 0, "finish_reason": "stop", "message": message} | override]})
        elif isinstance(override, tuple):
            self._send_json(override[0], {"error": {"message": override[1]}})
        else:
            self._send_json(override, {"error": {"message": f"denied for {authorization}"}})

    def _send_json(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")  # shortens the client's retry backoff
        self.send_header("Location", f"{self.server.url}/redirected")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())
