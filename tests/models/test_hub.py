"""Downloads, against a stand-in for the hub on loopback."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants, file_download, utils

from lockstep.models.checkpoint.folder import open_folder
from lockstep.support.errors import CheckpointError
from tests.checkpoints import update_json

NAME, COMMIT = "someone/tiny", "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        folder = self.server.folder
        files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
        revision, _, name = path.removeprefix(f"/{NAME}/resolve/").partition("/")
        if path == f"/api/models/{NAME}":
            listing = {"id": NAME, "sha": self.server.main, "siblings": [{"rfilename": name} for name in files]}
            self.reply(200, json.dumps(listing).encode())
        elif name in files:
            commit = self.server.main if revision == "main" else revision
            self.server.main = self.server.next_main
            self.reply(200, files[name].read_bytes(), {"X-Repo-Commit": commit})
        else:
            self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def reply(self, status, body, headers=()):
        self.send_response(status)
        standard = {"Content-Length": len(body), "ETag": f'"{digest(body)}"'}
        for key, value in (standard | dict(headers)).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


def point_at(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    for module in (constants, file_download):  # Old versions of the library keep a copy in the second.
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)


def forget_connections():
    """Before version 1, the library reads HF_HUB_OFFLINE only when it makes its HTTP client."""
    if hasattr(utils, "reset_sessions"):
        utils.reset_sessions()


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.main = server.next_main = COMMIT
        server.folder = shutil.copytree(tiny(max_shard_size="300KB").folder, tmp_path / "published")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(monkeypatch, server.server_port)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        forget_connections()
        yield server
        forget_connections()
        server.shutdown()


@pytest.fixture
def disconnect(monkeypatch):
    with socket.socket() as deaf:  # Bound but not listening, so it refuses every connection.
        deaf.bind(("127.0.0.1", 0))
        yield lambda: point_at(monkeypatch, deaf.getsockname()[1])


def filenames(folder):
    return {file.name for file in folder.iterdir()}


def test_only_the_needed_files_are_downloaded(hub, tiny):
    needed = filenames(hub.folder)
    (hub.folder / "onnx").mkdir()
    for extra in [
        "onnx/config.json",
        "pytorch_model.bin",
        "consolidated.safetensors",
        "tokenizer.model",
        "run.py",
    ]:
        (hub.folder / extra).write_text("unused")
    checkpoint = open_folder(NAME)
    assert checkpoint.name == NAME
    assert filenames(checkpoint.folder) == needed
    assert torch.equal(checkpoint.read("lm_head.weight"), tiny(max_shard_size="300KB").model.lm_head.weight)


def test_all_files_come_from_one_commit_when_the_branch_moves_during_the_download(hub):
    hub.next_main = "b" * 40
    folder = open_folder(NAME).folder
    assert folder.name == COMMIT
    assert filenames(folder) == filenames(hub.folder)


def test_a_cached_model_makes_no_request(hub):
    folder = open_folder(NAME).folder
    hub.requests.clear()
    assert open_folder(NAME).folder == folder
    assert hub.requests == []


@pytest.mark.parametrize("lost", ["model-00001-*", "tokenizer.json", "tokenizer_config.json", "config.json"])
def test_a_partial_download_is_completed(hub, lost):
    folder = open_folder(NAME).folder
    next(folder.glob(lost)).unlink()
    assert filenames(open_folder(NAME).folder) == filenames(hub.folder)


def test_a_cached_model_without_a_tokenizer_opens_while_the_hub_is_down(hub, disconnect):
    (hub.folder / "tokenizer.json").unlink()
    folder = open_folder(NAME).folder
    disconnect()
    assert open_folder(NAME).folder == folder


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub):
    update_json(hub.folder / "config.json", model_type="mamba")
    with pytest.raises(CheckpointError, match="mamba"):
        open_folder(NAME)
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


def test_each_reason_for_not_finding_a_model_is_one_line(hub, disconnect, monkeypatch):
    with pytest.raises(CheckpointError, match=r"^'someone/tinny' is neither a folder nor a model on the .*\Z"):
        open_folder("someone/tinny")
    disconnect()
    with pytest.raises(CheckpointError, match=r"^'someone/tiny' .* downloading it failed: .*\Z"):
        open_folder(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    forget_connections()
    with pytest.raises(CheckpointError, match=r"^'someone/tiny' .* HF_HUB_OFFLINE .*\Z"):
        open_folder(NAME)
