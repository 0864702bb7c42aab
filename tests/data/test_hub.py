"""`hf:` sources and models, through the real client, from a stand-in for the hub on loopback."""

import hashlib
import http.server
import json
import shutil
import threading
import types
import urllib.parse

import huggingface_hub
import pytest

from opd_jax import UserError, errors
from opd_jax.config import schema
from opd_jax.data import loading
from opd_jax.models.source import open_model
from tests.exits import exit_code

COMMIT = "c" * 40
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: [main/held.jsonl]}
- config_name: hard
  data_dir: hard
- config_name: outside
  data_files: ../a.jsonl
dataset_info:
- config_name: hard
  features:
  - {name: answer, dtype: {class_label: {names: {'0': 'no', '1': 'yes'}}}}
---
"""
# Each data file holds one problem, whose text is the file's name.
REPOSITORIES = {
    "o/carded": [
        "README.md",
        "main/train-1.jsonl",
        "main/train-0.jsonl",
        "main/held.jsonl",
        "hard/a.jsonl",
    ],
    "o/named": ["train.jsonl", "test.jsonl", "latest.jsonl", "dataset_infos.json", "named.py"],
    "o/sharded": ["data/mini-00000-of-00001.jsonl", "eval.jsonl"],
    "o/split": [
        "README.md",
        *(f"main/train-0000{number}-of-00003.jsonl" for number in range(3)),
        "main/held.jsonl",
    ],
    "o/ordered": ["train.jsonl", "b_train.jsonl", "training-a.jsonl", "train.csv", "train.txt"],
    "o/untested": ["README.md", "main/train-0.jsonl"],
    "o/scripted": ["scripted.py", "rows.pkl"],
    "o/model": ["config.json", "model.safetensors"],
}


def content_of(file):
    return CARD if file == "README.md" else json.dumps({"problem": file, "answer": 1})


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path = urllib.parse.urlparse(self.path).path.removeprefix("/api")
        parts = path.removeprefix("/datasets").removeprefix("/models").split("/")
        name, action, file = "/".join(parts[1:3]), parts[3:4], "/".join(parts[5:])
        found = name in REPOSITORIES
        if action == ["resolve"]:
            if self.command == "GET":
                self.server.fetched.add(file)
            content = content_of(file)
        elif action == ["tree"]:
            sizes = {file: len(content_of(file)) for file in REPOSITORIES[name]}
            content = json.dumps(
                [{"type": "file", "path": f, "size": n, "oid": COMMIT} for f, n in sizes.items()]
            )
        else:
            files = [{"rfilename": file} for file in REPOSITORIES.get(name, [])]
            content = json.dumps({"id": name, "sha": COMMIT, "siblings": files})
        self.send_response(self.server.status if found else 404)
        if not found:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content.encode()).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content.encode()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
    server.fetched, server.status = set(), 200
    monkeypatch.setattr(errors, "_RETRY_SECONDS", (0, 0))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def texts(source, **options):
    return [problem.text for problem in loading.load(schema.Data(source), **options)]


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("hf:o/carded:main", ["main/train-0.jsonl", "main/train-1.jsonl"]),
        ("hf:o/carded@v1:main:test", ["main/held.jsonl"]),
        ("hf:o/carded:hard", ["hard/a.jsonl"]),
        ("hf:o/named", ["train.jsonl"]),
        ("hf:o/named:test", ["test.jsonl"]),
        ("hf:o/named:default:test", ["test.jsonl"]),
        ("hf:o/ordered", ["b_train.jsonl", "train.jsonl", "training-a.jsonl"]),
        ("hf:o/sharded", ["data/mini-00000-of-00001.jsonl"]),
    ],
)
def test_only_the_files_of_the_config_and_split_are_fetched(hub, source, files):
    assert texts(source) == files
    assert hub.fetched - {"README.md"} == set(files)


def test_class_labels_on_the_card_get_their_names(hub):
    assert loading.load(schema.Data("hf:o/carded:hard"))[0].answer == "yes"
    assert loading.load(schema.Data("hf:o/carded:main"))[0].answer == "1"


def test_evaluation_can_prefer_the_test_split(hub):
    assert texts("hf:o/named", default_split="test") == ["test.jsonl"]


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("hf:o/carded", "needs one of its configs.*hard, main"),
        ("hf:o/carded:mian:test", "no config mian.*Did you mean main"),
        ("hf:o/named:tset", "no split tset.*Did you mean test"),
        ("hf:o/carded:outside", "outside the data set"),
        ("hf:o/scripted", "script is never run"),
        ("hf:o/absent", "did not give hf:o/absent.*hf auth login"),
        ("hf:", "Write hf:OWNER/NAME"),
    ],
)
def test_mistakes_are_explained(hub, source, complaint):
    with pytest.raises(UserError, match=complaint):
        texts(source)


def test_the_cache_serves_without_a_connection(hub, monkeypatch):
    online = texts("hf:o/carded:main")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert texts("hf:o/carded:main") == online
    with pytest.raises(UserError, match="did not give hf:o/named"):
        texts("hf:o/named")


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("hf:o/split:main", "main/held.jsonl.*HF_HUB_OFFLINE"),
        ("hf:o/named", "test.jsonl.*HF_HUB_OFFLINE"),
    ],
)
def test_a_cached_split_does_not_stand_in_for_another(hub, monkeypatch, source, complaint):
    train = texts(source)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert texts(source) == train
    with pytest.raises(UserError, match=complaint):
        texts(source, default_split="test")


def test_a_missing_shard_is_refused(hub, monkeypatch, tmp_path):
    texts("hf:o/split:main")
    next(tmp_path.rglob("train-00001-of-00003.jsonl")).unlink()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="main/train-00001-of-00003"):
        texts("hf:o/split:main")


def test_a_cache_that_does_not_list_the_files_is_not_trusted(hub, monkeypatch, tmp_path):
    texts("hf:o/named")
    shutil.rmtree(next(tmp_path.rglob("trees")))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="unset HF_HUB_OFFLINE"):
        texts("hf:o/named", default_split="test")


def test_a_split_on_the_card_without_files_is_refused(hub):
    with pytest.raises(UserError, match=r"lacks main/held\.jsonl, which its card lists"):
        texts("hf:o/untested:main", default_split="test")


def weights():
    return open_model("o/model").weight_files()


def problems():
    return texts("hf:o/named")


XET = "Data processing error: CAS service error : HTTP status client error (429 Too Many Requests)"


@pytest.mark.parametrize("command", [weights, problems])
@pytest.mark.parametrize(
    ("failures", "code", "message"),
    [
        ([RuntimeError(XET), TimeoutError()], 0, ""),
        ([RuntimeError(XET)] * 3, 1, "429 Too Many Requests). This looks like an outage"),
        ([TimeoutError()] * 3, 1, "TimeoutError. This looks like an outage"),
        ([RuntimeError("IO Error: No space left on device (os error 28)")], 2, "set HF_HOME"),
    ],
)
def test_a_failed_download_is_tried_again_unless_the_disk_is_full(
    hub, monkeypatch, capsys, command, failures, code, message
):
    left, get = list(failures), huggingface_hub.file_download.http_get

    def failing(*arguments, **options):
        if left:
            raise left.pop(0)
        return get(*arguments, **options)

    monkeypatch.setattr(huggingface_hub.file_download, "http_get", failing)
    assert exit_code(command) == code
    printed = capsys.readouterr().err
    assert message in printed and "Traceback" not in printed
    assert not left


@pytest.mark.parametrize("command", [weights, problems])
@pytest.mark.parametrize(("status", "code"), [(401, 2), (403, 2), (404, 2), (429, 1), (520, 1)])
def test_only_a_refusal_is_the_users_mistake(hub, command, status, code):
    hub.status = status
    assert exit_code(command) == code


def test_in_an_outage_the_cache_serves_and_what_it_lacks_is_no_mistake(hub):
    cached = problems(), weights()
    hub.status = 520
    assert (problems(), weights()) == cached
    with pytest.raises(errors.Outage, match=r"test\.jsonl"):
        texts("hf:o/named:test")


def test_weights_that_the_disk_cannot_hold_are_refused_before_the_download(hub, monkeypatch):
    disk = types.SimpleNamespace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    model = open_model("o/model")
    disk.free = len(content_of("model.safetensors")) - 1
    with pytest.raises(UserError, match=r"weights of o/model need .* HF_HOME"):
        model.weight_files()
    assert hub.fetched == {"config.json"}

    # Another process of this machine has begun the same download.
    (model.folder.parents[1] / "blobs/other.incomplete").write_bytes(b"1")
    with pytest.warns(UserWarning, match="disk space"):  # The client's own.
        fetched = model.weight_files()
    disk.free = 0
    assert model.weight_files() == fetched


def test_weights_that_are_not_cached_are_a_mistake_in_offline_mode(hub, monkeypatch):
    model = open_model("o/model")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="unset HF_HUB_OFFLINE"):
        model.weight_files()
