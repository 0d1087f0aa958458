"""Hub ids, through the Hub's own client and a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

COMMITS = {"main": "a" * 40, "old": "b" * 40}
EXTRAS = ["LICENSE", "USAGE_POLICY", "additional_chat_templates/tools.jinja", "README.md"]
UNWANTED = ["original/config.json", "original/model.safetensors", "pytorch_model.bin"]


@pytest.fixture(scope="module")
def hub(small_gpt_oss):
    files = {path.name: path.read_bytes() for path in small_gpt_oss.iterdir()}
    files |= {name: name.encode() for name in EXTRAS + UNWANTED}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
            _, _, name, kind, revision, file = [*path.split("/", 5), "", "main", ""][:6]
            commit = COMMITS.get(
                revision or "main", revision if revision in COMMITS.values() else None
            )
            fault = {"gated": "GatedRepo", "absent": "RepoNotFound"}.get(name)
            fault = fault or (None if commit else "RevisionNotFound")
            if kind == "resolve":
                body, fault = (
                    files.get(file, b""),
                    fault or (None if file in files else "EntryNotFound"),
                )
            elif kind == "tree":
                listed = [n for n in files if n.startswith(file)]
                body = json.dumps(
                    [
                        {
                            "type": "file",
                            "path": n,
                            "size": len(files[n]),
                            "oid": hashlib.sha1(files[n]).hexdigest(),
                        }
                        for n in listed
                    ]
                ).encode()
            else:
                body = json.dumps(
                    {
                        "id": f"maker/{name}",
                        "sha": commit,
                        "siblings": [{"rfilename": n} for n in files],
                    }
                ).encode()
            self.send_response({None: 200, "GatedRepo": 403}.get(fault, 404))
            headers = {
                "X-Error-Code": fault,
                "X-Repo-Commit": commit,
                "Content-Length": len(body),
                "ETag": f'"{hashlib.sha1(body).hexdigest()}"',
            }
            for header, value in headers.items():
                if value is not None:
                    self.send_header(header, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def python(hub, tmp_path):
    def run(*words, offline=False):
        own = {
            "HF_ENDPOINT": hub,
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": str(int(offline)),
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        done = subprocess.run(
            [sys.executable, *words],
            env=others | own,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=False,
        )
        return done.stdout + done.stderr

    return run


def test_a_revision_comes_with_its_licence_and_templates(python, tmp_path):
    said = python(
        "-m", "mxfour", "convert", "maker/model", "--revision", "old", "--outfile", "copy"
    )
    (snapshot,) = tmp_path.glob("hub/*/snapshots/*")
    assert snapshot.name == COMMITS["old"]
    assert all((tmp_path / "copy" / name).read_text() == name for name in EXTRAS), said
    assert not any((snapshot / name).exists() for name in UNWANTED)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["maker/gated"], "it is gated: ask for access"),
        (
            ["maker/absent"],
            "no such model: check the name or, if private, run `hf auth login`",
        ),
        (["maker/model", "--revision=next"], "it has no revision next"),
    ],
)
def test_a_refusal_says_what_to_do(python, words, advice):
    assert advice in python("-m", "mxfour", "convert", *words)


def test_what_transformers_has_cached_works_offline(python):
    fetch = """if 1:
        from huggingface_hub import hf_hub_download, snapshot_download
        snapshot_download("maker/model", allow_patterns="model-*")  # as transformers fetches shards
        for name in ("config.json", "model.safetensors.index.json", "tokenizer.json"):
            hf_hub_download("maker/model", name)"""
    assert "Error" not in python("-c", fetch)
    assert "Wrote" in python("-m", "mxfour", "convert", "maker/model", offline=True)
    assert "the Hub did not supply it" in python(
        "-m", "mxfour", "convert", "maker/other", offline=True
    )
