"""As much of W&B's server as a run and `wandb sync` need, on this machine."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    """Holds one run. As on the real server, lines that arrive at an offset replace what was there."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.run, self.lines = None, []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def answer(self, path, request):
        if path.endswith("file_stream"):
            if history := request.get("files", {}).get("wandb-history.jsonl"):
                start = history["offset"]
                self.lines[start : start + len(history["content"])] = history["content"]
            return {}
        query, variables = request["query"], request.get("variables") or {}
        project = {"id": "1", "name": "attnlab", "entity": {"id": "1", "name": "lab"}}
        if "upsertBucket" in query:
            self.run = self.run or {"id": "1", "name": variables["name"], "project": project}
            return {"data": {"upsertBucket": {"bucket": self.run, "inserted": True}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.address}/file"} for name in variables["files"]]
            return {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}}
        if "createArtifact(" in query:  # A table is one. The server says that it has it already.
            artifact = {"id": "1", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
            return {"data": {"createArtifact": {"artifact": artifact}}}
        if "RunResumeStatus" in query:
            stored = {"historyLineCount": len(self.lines), "historyTail": json.dumps(self.lines[-1:])}
            stored |= {"eventsLineCount": 0, "eventsTail": "[]", "logLineCount": 0, "config": "{}"}
            stored |= {"summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}
            return {"data": {"model": project | {"bucket": self.run and self.run | stored}}}
        return {"data": {"viewer": {"id": "1", "entity": "lab", "username": "lab", "flags": "{}"}}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        answer = json.dumps(self.server.answer(self.path, request)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass
