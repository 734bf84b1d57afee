"""A stand-in for the Hub on loopback: as much of its HTTP API as pushing and pulling a model needs."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

TOKEN = "hf_stand_in"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos = {}
        self.uploads = []  # every file of every commit, as (name, content)
        self.url = f"http://127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def commit_of(self, repo):
        return hashlib.sha1(repr(sorted(self.server.repos[repo].items())).encode()).hexdigest()

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        match = re.fullmatch(
            r"(/api/models|/api/datasets|/datasets)?/([^/]+/[^/]+)/?(resolve|tree|revision)?/?([^/]*)/?(.*)", path
        )
        _, repo, verb, _, name = match.groups() if match else [None] * 5
        if repo == "owner/gated":
            return self.reply({"error": "gated"}, 401, X_Error_Code="GatedRepo")
        if repo not in self.server.repos:
            return self.reply({"error": "not found"}, 404, X_Error_Code="RepoNotFound")
        files, commit = self.server.repos[repo], self.commit_of(repo)
        digests = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if verb == "resolve" and name in files:
            return self.reply(files[name], ETag=f'"{digests[name]}"', X_Repo_Commit=commit)
        if name:
            return self.reply({"error": "no such file"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if verb == "tree":
            return self.reply([{"type": "file", "path": f, "size": len(files[f]), "oid": digests[f]} for f in files])
        return self.reply({"id": repo, "sha": commit, "siblings": [{"rfilename": file} for file in files]})

    do_HEAD = do_GET

    def do_POST(self):
        path, body = urlparse(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            return self.reply({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials in Authorization header"}, 401)
        if path == "/api/repos/create":
            repo = f"{json.loads(body).get('organization') or 'owner'}/{json.loads(body)['name']}"
            self.server.repos.setdefault(repo, {})
            return self.reply({"url": f"{self.server.url}/{repo}"})
        repo, verb = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/.*", path).groups()
        if verb == "preupload":
            files = json.loads(body)["files"]
            return self.reply(
                {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            )
        for entry in map(json.loads, body.splitlines()):
            if entry["key"] == "file":
                name, content = entry["value"]["path"], base64.b64decode(entry["value"]["content"])
                self.server.repos[repo][name] = content
                self.server.uploads.append((name, content))
        commit = self.commit_of(repo)
        return self.reply({"commitUrl": f"{self.server.url}/{repo}/commit/{commit}", "commitOid": commit})
