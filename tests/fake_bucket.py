"""A stand-in for Cloud Storage on loopback: the part of its JSON API that the clients here use."""

import base64
import email
import http.server
import itertools
import json
import re
import sys
import threading
import urllib.parse

import google_crc32c

NAME = "bucket"


class Bucket(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.uploads = {}, {}
        self.generations, self.lock = itertools.count(1), threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def environment(self):
        """Points every client here, and keeps each from looking for credentials."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GOOGLE_APPLICATION_CREDENTIALS": "/no/such/file",
            "NO_GCE_CHECK": "true",
            "GCE_METADATA_HOST": self.url.removeprefix("http://"),
            "GCE_METADATA_ROOT": self.url.removeprefix("http://"),
            "GCE_METADATA_IP": self.url.removeprefix("http://"),
        }

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # A client was killed.
            super().handle_error(request, address)

    def put(self, name, content):
        self.objects[name] = content, next(self.generations)

    def upload(self, folder, prefix):
        for path in folder.iterdir():
            self.put(f"{prefix}/{path.name}", path.read_bytes())
        return f"gs://{NAME}/{prefix}"

    def download(self, prefix, folder):
        for name, (content, _) in self.objects.items():
            if name.startswith(f"{prefix}/") and not name.endswith("/"):
                path = folder / name.removeprefix(f"{prefix}/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        return folder

    def describe(self, name):
        content, generation = self.objects[name]
        when = "2026-01-01T00:00:00.000Z"
        own = {"name": name, "size": str(len(content)), "generation": str(generation)}
        return own | {
            "kind": "storage#object",
            "bucket": NAME,
            "crc32c": base64.b64encode(google_crc32c.Checksum(content).digest()).decode(),
            "updated": when,
            "timeCreated": when,
        }

    def listing(self, prefix, delimiter):
        items, folders = [], set()
        for name in sorted(name for name in self.objects if name.startswith(prefix)):
            head, slash, _ = name.removeprefix(prefix).partition("/")
            if delimiter and slash:
                folders.add(f"{prefix}{head}/")
            else:
                items.append(self.describe(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}


class _Request(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, *headers = self._answer(self.command, self.path, body)
        if status >= 400:
            content = {"error": {"code": status, "message": content}}
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), [("Content-Type", "application/json")]
        self.send_response(status)
        for header in (*headers, ("Content-Length", len(content))):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_DELETE = do_GET

    def _answer(self, method, target, body):
        bucket, url = self.server, urllib.parse.urlsplit(target)
        query = dict(urllib.parse.parse_qsl(url.query))
        if url.path.startswith("/batch/"):
            return self._batch(body)
        if copying := re.search(r"/o/([^/]+)/rewriteTo/b/[^/]+/o/([^/]+)", url.path):
            source, copy = map(urllib.parse.unquote, copying.groups())
            bucket.put(copy, bucket.objects[source][0])
            return 200, {"done": True, "resource": bucket.describe(copy)}
        parts = re.search(r"/b/([^/]+)(/o)?/?([^/]*)$", url.path)
        if not parts or parts[1] != NAME:
            return 404, "The specified bucket does not exist."
        if not parts[2]:
            return 200, {"kind": "storage#bucket", "name": NAME}
        name = urllib.parse.unquote(parts[3]) or query.get("name", "")
        if query.get("uploadType") == "resumable":
            return self._resumable(name, query, body)
        if query.get("uploadType") == "multipart":
            kind = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
            boundary = b"--" + email.message_from_bytes(kind).get_boundary().encode()
            _, about, content, _ = body.split(boundary)
            name = json.loads(about[about.index(b"{") :])["name"]
            body = re.split(rb"\r?\n\r?\n", content, maxsplit=1)[1][:-1]
        if method == "GET" and not name:
            return 200, bucket.listing(query.get("prefix", ""), query.get("delimiter"))

        content, generation = bucket.objects.get(name, (None, 0))
        if content is None and "uploadType" not in query:
            return 404, f"No such object: {name}"
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412, "Precondition failed"
        if query.get("ifGenerationNotMatch") == str(generation):
            return 304, b""
        if "uploadType" in query:
            bucket.put(name, body)
        elif method == "DELETE":
            del bucket.objects[name]
            return 204, b""
        elif query.get("alt") == "media":
            return self._media(content, generation)
        return 200, bucket.describe(name)

    def _media(self, content, generation):
        headers, status = [("x-goog-generation", generation)], 200
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(asked[1]), min(int(asked[2] or len(content)), len(content) - 1)
            if first > last:
                return 416, "Request range not satisfiable"
            headers.append(("Content-Range", f"bytes {first}-{last}/{len(content)}"))
            status, content = 206, content[first : last + 1]
        return status, content, *headers

    def _resumable(self, name, query, body):
        bucket = self.server
        if "upload_id" not in query:
            number = str(next(bucket.generations))
            bucket.uploads[number] = name or json.loads(body)["name"], bytearray()
            place = f"{bucket.url}/upload/storage/v1/b/{NAME}/o?uploadType=resumable"
            return 200, b"", ("Location", f"{place}&upload_id={number}")
        name, content = bucket.uploads[query["upload_id"]]
        content += body
        if self.headers.get("Content-Range", "").endswith("/*"):
            return 308, b"", ("Range", f"bytes=0-{len(content) - 1}")
        bucket.put(name, bytes(content))
        return 200, bucket.describe(name)

    def _batch(self, body):
        replies = []
        for number, target in enumerate(re.findall(r"DELETE (\S+)", body.decode()), 1):
            status, *_ = self._answer("DELETE", target, b"")
            head = f"Content-Type: application/http\r\nContent-ID: <response-{number}>"
            phrase = http.HTTPStatus(status).phrase
            replies.append(f"--part\r\n{head}\r\n\r\nHTTP/1.1 {status} {phrase}\r\n\r\n")
        content = "".join([*replies, "--part--\r\n"]).encode()
        return 200, content, ("Content-Type", "multipart/mixed; boundary=part")
