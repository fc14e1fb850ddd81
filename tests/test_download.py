import errno
import gzip
import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
import yaml
from conftest import ROOT, generate_sentences

import nlpexp
from nlpexp.data import sources
from nlpexp.data.download import RemoteFile
from nlpexp.errors import DataError

CONTENT = generate_sentences(100).encode()
HASH = hashlib.sha256(CONTENT).hexdigest()


TREEBANK = ["xx_y-ud-train-a.conllu", "xx_y-ud-train-b.conllu", "xx_y-ud-test.conllu"]


def build_zip(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, CONTENT)
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        pages = {
            "/good": CONTENT,
            "/cut": CONTENT,
            "/flaky": CONTENT,
            "/text8.zip": build_zip("text8"),
        }
        others = ["README.md", "not-to-release/old-ud-train.conllu"]
        pages["/UD_X-Y/r2.16.zip"] = build_zip(*(f"top/{name}" for name in TREEBANK + others))
        body = (pages | dict.fromkeys(["/portal", "/portal.zip"], b"<html>")).get(self.path)
        if body is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        is_cut = self.path == "/cut" or self.server.requests == ["/flaky"]
        return self.wfile.write(body[:100] if is_cut else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("NLPEXP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time", mock.Mock())  # no pause between retries
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_file_is_downloaded_once(server):
    remote = RemoteFile(file="a.txt", url=f"{server.url}/good", sha256=HASH)
    assert remote.ensure_file("set", None).read_bytes() == CONTENT
    assert remote.ensure_file("set", None).read_bytes() == CONTENT
    assert server.requests == ["/good"]


def test_a_broken_connection_is_retried(server):
    remote = RemoteFile(file="a.txt", url=f"{server.url}/flaky", sha256=HASH)
    assert remote.ensure_file("set", None).read_bytes() == CONTENT
    assert server.requests == ["/flaky"] * 2


def test_every_named_set_has_a_hash_and_uses_https():
    configs = (yaml.safe_load(path.read_text()) for path in ROOT.glob("configs/dataset/*.yaml"))
    files = [file for config in configs for file in config.get("files", {}).values()]
    assert {(len(file["sha256"]), file["url"][:6]) for file in files} == {(64, "https:")}


def test_files_without_a_hash_are_cached_by_url(server):
    RemoteFile(file="a.txt", url=f"{server.url}/portal").ensure_file("set", None)
    remote = RemoteFile(file="a.txt", url=f"{server.url}/good")
    assert remote.ensure_file("set", None).read_bytes() == CONTENT


def test_truncated_cache_entry_is_downloaded_again(server):
    remote = RemoteFile(file="a.txt", url=f"{server.url}/good")
    remote.ensure_file("set", None).write_bytes(CONTENT[:100])
    assert remote.ensure_file("set", None).read_bytes() == CONTENT


@pytest.mark.parametrize("is_treebank", [False, True])
def test_full_disk_is_reported_as_a_cache_error(server, monkeypatch, is_treebank):
    monkeypatch.setattr(sources, "UD_ARCHIVE_URL", server.url + "/UD_{name}/r{release}.zip")

    def download():
        if is_treebank:
            return sources.Universal(treebank="X-Y").texts(None)["test"].paths[0]
        return RemoteFile(file="a.txt", url=f"{server.url}/good").ensure_file("set", None)

    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("shutil.move", side_effect=full), pytest.raises(DataError) as caught:
        download()
    assert "No space left on device. Set NLPEXP_CACHE" in str(caught.value)
    assert download().read_bytes() == CONTENT


def test_text8_trains_from_its_archive(server):
    source = f"dataset.files.train.url={server.url}/text8.zip"
    run = nlpexp.train(
        "dataset=text8",
        source,
        f"dataset.files.train.sha256={HASH}",
        "trainer.max_steps=2",
        quiet=True,
    )
    assert sum(split["tokens"] for split in run.metrics["data"]["splits"].values()) == 700


@pytest.mark.parametrize(
    ("page", "sha256", "cause"),
    [
        ("/missing", HASH, "Not Found"),
        ("/portal", HASH, "wrong SHA-256"),
        ("/cut", None, "IncompleteRead"),
        ("/portal.zip", None, "not a zip"),
    ],
)
def test_failed_download_gives_a_hint_and_leaves_no_files(server, page, sha256, cause):
    remote = RemoteFile(file="a.txt", url=server.url + page, sha256=sha256)
    with pytest.raises(DataError) as caught:
        remote.ensure_file("set", Path("data"))
    for part in (cause, f"Fetch {remote.url}", str(Path("data/set/a.txt"))):
        assert part in str(caught.value)
    assert [p for p in Path("cache").rglob("*") if p.is_file() and p.suffix != ".lock"] == []


def test_data_dir_is_verified_and_prevents_the_download(server):
    remote = RemoteFile(file="a.txt", url=f"{server.url}/good", sha256=HASH)
    local = Path("data/set/a.txt.gz")
    local.parent.mkdir(parents=True)
    local.write_bytes(gzip.compress(CONTENT))
    assert remote.ensure_file("set", Path("data")) == local
    local.write_bytes(gzip.compress(b"other text"))
    with pytest.raises(DataError, match="hash differs"):
        remote.ensure_file("set", Path("data"))
    assert server.requests == []


def test_treebank_is_read_from_data_dir_or_downloaded_once(server, monkeypatch):
    def list_files(name, data_dir=None):
        texts = sources.Universal(treebank=name).texts(data_dir)
        return {split: [path.name for path in text.paths] for split, text in texts.items()}

    monkeypatch.setattr(sources, "UD_ARCHIVE_URL", server.url + "/UD_{name}/r{release}.zip")
    assert (
        list_files("X-Y") == list_files("UD_X-Y") == {"train": TREEBANK[:2], "test": TREEBANK[2:]}
    )
    Path("data/UD_X-Y").mkdir(parents=True)
    for name in ("train.conllu", "train.conllu.gz", "train.txt", "dev.conllu.gz"):
        Path(f"data/UD_X-Y/xx_y-ud-{name}").touch()
    local = {"train": ["xx_y-ud-train.conllu"], "valid": ["xx_y-ud-dev.conllu.gz"]}
    assert list_files("X-Y", Path("data")) == list_files("xx_y", Path("data")) == local
    assert len(server.requests) == 1
    with pytest.raises(DataError, match="Could not download X-Z"):
        list_files("X-Z")
    with pytest.raises(DataError, match="give its full name"):
        list_files("xx_y")
