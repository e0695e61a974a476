"""Downloads, against a stand-in for the hub on loopback."""

import hashlib
import json
import re
import shutil
import socket
import threading
import traceback
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants, file_download, hf_hub_download, utils

from bench.peers.gguf_writer import Conversion, as_type
from lockstep import Engine, LoadOptions, load_model, save_quantized
from lockstep.models.checkpoint.folder import open_checkpoint, open_folder
from lockstep.support.errors import CheckpointError
from tests.apps.commands import run
from tests.checkpoints import CHAT_TEMPLATE, EOS_ID, update_json
from tests.engine.support import PROMPT, QUIET, assert_near, greedy, logprobs_of

NAME, COMMIT, OLD_COMMIT = "someone/tiny", "a" * 40, "c" * 40
TOKEN = "hf_notARealToken"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        server = self.server
        server.requests.append(path)
        asked = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?()", path)
        name, revision, filename = (asked or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)).groups()
        commits = {"main": server.main} | ({"v1": OLD_COMMIT} if name == NAME else {})
        commit = commits.get(revision or "main", revision)
        folder = ({NAME: server.old if commit == OLD_COMMIT else server.folder} | server.others).get(name)
        if folder is None or (server.token and self.headers["Authorization"] != f"Bearer {server.token}"):
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if commit not in (COMMIT, *commits.values()):
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
        if not filename:
            listing = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self.reply(200, json.dumps(listing).encode())
        if filename not in files:
            return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        server.main = server.next_main
        return self.reply(200, files[filename].read_bytes(), {"X-Repo-Commit": commit})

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
        server.requests, server.others, server.token = [], {}, None
        server.old = tiny(seed=1).folder  # The tag v1 holds other weights.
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
    with warnings.catch_warnings(action="error"):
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


def cache_as_another_tool(hub):
    """Publish a second end token and a template in files of their own, and cache all but those two."""
    update_json(hub.folder / "generation_config.json", eos_token_id=[EOS_ID, 7])
    update_json(hub.folder / "tokenizer_config.json", "chat_template")
    (hub.folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    for name in filenames(hub.folder) - {"generation_config.json", "chat_template.jinja"}:
        hf_hub_download(NAME, name)


def test_what_another_tool_left_out_is_fetched_from_the_cached_commit(hub):
    cache_as_another_tool(hub)
    hub.main = hub.next_main = "b" * 40
    with Engine.load(NAME, **QUIET) as engine:
        assert engine.stats()["revision"] == COMMIT
        assert engine.stats()["eos_token_ids"] == [7, EOS_ID]
        assert engine.decode(engine.encode([{"role": "user", "content": "hi"}])) == "<s>user: hi</s>assistant:"


def test_what_another_tool_left_out_draws_a_warning_offline(hub, monkeypatch):
    cache_as_another_tool(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    forget_connections()
    with pytest.warns(UserWarning, match=r"someone/tiny lacks generation_config\.json, chat_template\.jinja"):
        assert open_folder(NAME).tokenizer()


def test_files_that_a_model_never_had_are_asked_for_once(hub):
    (hub.folder / "generation_config.json").unlink()
    update_json(hub.folder / "tokenizer_config.json", "chat_template")
    for name in filenames(hub.folder):
        hf_hub_download(NAME, name)
    hub.requests.clear()
    open_folder(NAME)
    open_folder(NAME)
    assert hub.requests == [f"/api/models/{NAME}/revision/{COMMIT}"]


@pytest.mark.parametrize("revision", ["v1", OLD_COMMIT])
def test_a_revision_has_its_own_weights_and_is_cached_beside_main(hub, tiny, revision):
    open_folder(NAME)
    with Engine.load(NAME, revision=revision, **QUIET) as engine:
        assert engine.stats()["revision"] == OLD_COMMIT
        assert_near(engine.score(PROMPT, [5, 6]).logprobs, logprobs_of(tiny(seed=1).model, PROMPT, [5, 6]))
    hub.requests.clear()
    tokens = torch.tensor([PROMPT])
    assert load_model(NAME, revision=revision)(tokens).allclose(tiny(seed=1).model(tokens).logits, atol=1e-4)
    assert open_folder(NAME).commit == COMMIT
    assert hub.requests == []


def test_a_bad_revision_is_named(hub, tiny):
    with pytest.raises(CheckpointError, match=r"^'someone/tiny' has no revision 'v2' on the Hugging Face hub\Z"):
        Engine.load(NAME, revision="v2")
    with pytest.raises(TypeError, match="revision must be a string"):
        load_model(NAME, revision=1)
    with pytest.warns(UserWarning, match="revision 'v1' has no effect"):
        load_model(tiny().folder, revision="v1")


def test_the_token_serves_a_draft_and_a_tokenizer_but_the_revision_does_not(hub, tiny):
    hub.token, hub.others = TOKEN, {"someone/draft": tiny().folder, "someone/words": tiny().folder}
    options = {"revision": "v1", "token": TOKEN, "draft": "someone/draft", "tokenizer": "someone/words"}
    with Engine.load(NAME, **options, **QUIET) as engine:
        assert engine.generate("The sea", greedy()).text
        assert engine.stats()["tokenizer"] == "someone/words"
        assert TOKEN not in repr([engine.stats(), LoadOptions(NAME, **options)])
    assert not [path for path in hub.requests if "words" in path and path.endswith(".safetensors")]


def test_a_tokenizer_of_the_models_own_name_has_its_revision(hub):
    update_json(hub.folder / "tokenizer_config.json", eos_token="<s>")
    with Engine.load(NAME, revision="v1", tokenizer=NAME, **QUIET) as engine:
        assert engine.tokenizer.eos_token_id == EOS_ID


def test_a_repository_may_hold_only_a_tokenizer(hub, tiny, tmp_path):
    (words := tmp_path / "words").mkdir()
    shutil.copy(tiny().folder / "tokenizer.json", words)
    hub.others = {"someone/words": words, "someone/mute": tiny(tokenizer=False).folder}
    for _ in range(2):
        hub.requests.clear()
        with Engine.load("someone/mute", tokenizer="someone/words", **QUIET) as engine:
            assert engine.decode(engine.encode("The sea")) == "<s>The sea"
    assert hub.requests == []
    with pytest.raises(CheckpointError, match="someone/mute has no tokenizer"):
        Engine.load(NAME, tokenizer="someone/mute")


@pytest.mark.parametrize("token", [None, f"{TOKEN}2", f"{TOKEN}\n2", f"{TOKEN}é", TOKEN.encode()])
@pytest.mark.parametrize("load", [Engine.load, load_model, lambda name, token: save_quantized(name, "", token=token)])
def test_no_error_quotes_a_token(hub, load, token):
    hub.token = TOKEN
    with pytest.raises((TypeError, ValueError), match="token") as caught:
        load(NAME, token=token)
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


def test_the_flags_reach_the_hub_and_the_token_reaches_no_output(hub, tiny, tmp_path):
    hub.token, rows, out = TOKEN, tmp_path / "rows.txt", tmp_path / "out"
    flags = "--model", NAME, "--revision", "v1", "--token", TOKEN, "--device", "cpu"
    rows.write_text("The sea\n")
    out.mkdir()
    results = [
        run("quantize", *flags, "--output", out / "int8"),
        run("generate", *flags, "--weights", "int8", "--seed", "1", "--input", rows, "--output", out / "rows.jsonl"),
    ]
    assert [result.status for result in results] == [0, 0]
    assert TOKEN not in repr(results)
    assert not [file for file in out.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]
    expected = json.loads((out / "rows.jsonl").read_text(encoding="utf-8"))
    for model in (out / "int8", tiny(seed=1).folder):
        own = run("generate", "--model", model, "--device=cpu", "--weights=int8", "--seed=1", "--input", rows)
        assert own.rows == [expected]


@pytest.fixture
def gguf_repository(hub, tiny, tmp_path):
    """The name of a repository with a split model in a subfolder, and with a projector."""
    folder = hub.others["someone/tiny-GGUF"] = tmp_path / "gguf"
    (folder / "F32").mkdir(parents=True)
    Conversion(tiny().folder).write(folder / "F32" / "tiny.gguf", as_type("F32"), tensors_per_file=12)
    (folder / "mmproj.gguf").write_text("unused")
    return "someone/tiny-GGUF"


def test_only_the_gguf_files_of_one_model_are_downloaded(hub, gguf_repository, tiny):
    Conversion(tiny().folder).write(hub.others[gguf_repository] / "tiny-Q8_0.gguf", as_type("Q8_0"))
    first = "F32/tiny-00001-of-00002.gguf"
    with pytest.raises(CheckpointError, match=f"Choose one as gguf_file: {first}, tiny-Q8_0.gguf$"):
        load_model(gguf_repository)
    with pytest.raises(CheckpointError, match=f"has no file absent.gguf: it has {first}"):
        load_model(gguf_repository, gguf_file="absent.gguf")
    with Engine.load(gguf_repository, gguf_file=first, **QUIET) as engine:
        assert engine.stats()["revision"] == COMMIT
    fetched = {path.partition("/resolve/")[2].partition("/")[2] for path in hub.requests if "/resolve/" in path}
    assert fetched == {first, "F32/tiny-00002-of-00002.gguf"}
    hub.requests.clear()
    checkpoint = open_checkpoint(f"{gguf_repository}/{first}")
    assert torch.equal(checkpoint.read("lm_head.weight"), tiny().model.lm_head.weight)
    assert hub.requests == []


def test_the_only_gguf_model_needs_no_name_and_a_partial_download_is_completed(hub, gguf_repository):
    first = open_checkpoint(gguf_repository).path
    second = first.with_name("tiny-00002-of-00002.gguf")
    second.unlink()
    assert open_checkpoint(gguf_repository, gguf_file=f"F32/{first.name}").commit == COMMIT
    assert second.exists()


def test_a_repository_that_lacks_a_part_is_refused_before_any_download(hub, gguf_repository):
    (hub.others[gguf_repository] / "F32" / "tiny-00002-of-00002.gguf").unlink()
    with pytest.raises(CheckpointError, match=r"lacks F32/tiny-00002-of-00002\.gguf"):
        load_model(gguf_repository)
    assert not any("/resolve/" in path for path in hub.requests)


def test_an_adapter_comes_from_the_hub_with_its_base_and_then_from_the_cache(hub, tiny, lora, tmp_path, disconnect):
    adapter = lora(tiny())
    for name in "someone/lora", "someone/other":
        hub.others[name] = shutil.copytree(adapter.folder, tmp_path / name)
        update_json(hub.others[name] / "adapter_config.json", base_model_name_or_path=NAME)
    for _ in range(2):
        with Engine.load("someone/lora", **QUIET) as engine:
            engine.load_adapter("other", "someone/other")
            for name in None, "other":
                found = engine.score(PROMPT, [1, 2], adapter=name).logprobs
                assert_near(found, logprobs_of(adapter.model, PROMPT, [1, 2]))
        disconnect()


def test_a_repository_with_both_weights_and_an_adapter_is_the_one_or_the_other_by_how_it_is_loaded(hub, tiny, lora):
    with Engine.load(tiny().folder, **QUIET) as engine:
        with pytest.raises(CheckpointError, match="is not a PEFT adapter"):
            engine.load_adapter("a", NAME)
        shutil.copytree(lora(tiny()).folder, hub.folder, dirs_exist_ok=True)
        engine.load_adapter("a", NAME)
    with pytest.warns(UserWarning, match="beside its weights"), Engine.load(NAME, **QUIET) as engine:
        assert engine.stats()["adapters"] == []
