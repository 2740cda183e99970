"""A loopback stand-in for the Hugging Face hub: what the real client asks of it, and no more."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_good"


def revision(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append((self.command, path))
        if hub.drop and hub.drop in path:
            return self.connection.close()
        if path.startswith("/upload/"):
            hub.blobs[path.removeprefix("/upload/")] = body
            return self.reply({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid token"}, 401)
        if path == "/api/validate-yaml":
            return self.reply({"errors": [], "warnings": []})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in hub.repos else 200
            hub.repos.setdefault(name, {"private": asked.get("visibility") == "private", "files": {}})
            return self.reply({"url": f"{hub.url}/{name}"}, status)
        name, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(/.*)?", path).groups("")
        if name not in hub.repos:
            return self.reply({"error": "No such repo"}, 404, X_Error_Code="RepoNotFound")
        return self.answer_for(name, hub.repos[name], rest, body)

    def answer_for(self, name, repo, rest, body):
        hub, files = self.server, repo["files"]
        if asked := re.match(r"/(?:revision|tree|resolve)/([0-9a-f]{40})", rest):
            files = hub.commits[asked[1]]
        if rest.startswith("/preupload"):
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = [
                {"path": path, "uploadMode": "lfs" if "safetensors" in path else "regular", "shouldIgnore": False}
                for path in paths
            ]
            return self.reply({"files": modes})
        if rest.endswith("/objects/batch"):
            wanted = json.loads(body)["objects"]
            return self.reply(
                {
                    "objects": [
                        one | {"actions": {"upload": {"href": f"{hub.url}/upload/{one['oid']}"}}} for one in wanted
                    ]
                }
            )
        if rest.startswith("/commit"):
            for key, value in ((line["key"], line["value"]) for line in map(json.loads, body.splitlines())):
                if key == "deletedFile":
                    del files[value["path"]]
                elif key != "header":
                    files[value["path"]] = (
                        hub.blobs[value["oid"]] if key == "lfsFile" else base64.b64decode(value["content"])
                    )
            hub.commits[revision(files)] = dict(files)
            return self.reply({"commitUrl": f"{hub.url}/{name}/commit/{revision(files)}", "commitOid": revision(files)})
        if rest.startswith("/tree"):
            return self.reply(
                [
                    {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for path, data in files.items()
                ]
            )
        if rest.startswith("/resolve"):
            data = files.get(rest.split("/", 3)[3])
            if data is None:
                return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=revision(files))
            return self.reply(data, ETag=f'"{hashlib.sha1(data).hexdigest()}"', X_Repo_Commit=revision(files))
        siblings = [{"rfilename": path} for path in files]
        return self.reply({"id": name, "sha": revision(files), "private": repo["private"], "siblings": siblings})

    do_GET = do_HEAD = do_POST = do_PUT = answer


@contextmanager
def running_hub(home):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.url, hub.repos, hub.blobs, hub.requests, hub.drop = f"http://127.0.0.1:{hub.server_port}", {}, {}, [], None
        hub.commits = {}
        hub.env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HOME": str(home), "NO_PROXY": "127.0.0.1"}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()
