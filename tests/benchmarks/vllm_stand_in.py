"""Stands in for `python -m vllm.entrypoints.cli.main`: answers as vLLM 0.26 does under load, with
several tokens in an event, and gives another text every time. It records its start and its requests
in the file that STAND_IN_RECORD names."""

import itertools
import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKENS_AN_EVENT = 4
EVENT_S = 0.004
NUMBERS = itertools.count()
RECORD = os.open(os.environ["STAND_IN_RECORD"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def record(entry):
    os.write(RECORD, json.dumps(entry).encode() + b"\n")


def flag(name):
    return sys.argv[sys.argv.index(name) + 1]


class Handler(BaseHTTPRequestHandler):
    def reply(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() if body else b"")

    def do_GET(self):
        models = {"data": [{"id": flag("--served-model-name"), "owned_by": "vllm"}]}
        self.reply({"/v1/models": models, "/version": {"version": "0.0.1"}}[self.path])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        record(body)
        n_prompt, n_wanted = len(body["prompt"]), body["max_tokens"]
        if body["model"] != flag("--served-model-name"):
            self.reply({"error": "no such model"}, 404)
        elif n_prompt + n_wanted > int(flag("--max-model-len")):
            self.reply({"error": "too long"}, 400)
        elif not body.get("stream"):
            self.reply({"choices": [{"text": str(next(NUMBERS))}]})
        else:
            self.reply(None)
            for count in [*range(1, n_wanted, TOKENS_AN_EVENT), n_wanted]:
                time.sleep(EVENT_S)
                usage = {"prompt_tokens": n_prompt, "completion_tokens": count}
                event = json.dumps({"choices": [{"text": "a"}], "usage": usage})
                self.wfile.write(f"data: {event}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")


class Server(ThreadingHTTPServer):
    request_queue_size = 256


if __name__ == "__main__":
    record({"pid": os.getpid(), "words": sys.argv[1:]})
    if "--no-such-flag" in sys.argv:
        sys.exit("unrecognized arguments: --no-such-flag")
    Server((flag("--host"), int(flag("--port"))), Handler).serve_forever()
