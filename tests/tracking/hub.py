"""Serve the model folder in argv[1] as a hub on loopback, and run the rest of the command line against it."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files = {file.name: file.read_bytes() for file in Path(sys.argv[1]).iterdir()}
        path = self.path.split("?")[0]
        if "/resolve/" in path:
            body = files[path.rpartition("/")[2]]
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(b), "oid": COMMIT} for n, b in files.items()]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "org/tiny", "sha": COMMIT, "siblings": siblings}).encode()

        self.send_response(200)
        self.send_header("x-repo-commit", COMMIT)
        self.send_header("etag", hashlib.sha256(body).hexdigest())
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
    sys.exit(subprocess.call(sys.argv[2:]))
