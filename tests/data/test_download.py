"""Every link here leads to the server that the fixture starts on loopback."""

import json
import socket
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from fastdims.data import guard
from tests.corpora import PIXELS, as_options, fastdims, read_rows, video_rows

BODY = bytes(range(256)) * 400


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.strip("/")
        server.hits[name] += 1
        first, wanted = server.hits[name] == 1, self.headers["Range"]
        server.ranges.append(wanted)
        tag = '"new"' if name == "changed" and not first else '"old"'
        if name == "gone" or (name == "busy" and first):
            self.answer(404 if name == "gone" else 503)
        elif name.startswith("to-"):
            places = {"to-good": "/good", "to-loop": "/to-loop", "to-file": Path(__file__).as_uri()}
            self.answer(302, Location=places.get(name, f"ftp://127.0.0.1:{server.server_port}/good"))
        elif name == "silent":
            server.closing.wait(5)
        elif name == "page":
            self.answer(200, b"<p>Log in", **{"Content-Type": "text/html"})
        elif name == "endless":
            self.send_response(200)
            self.end_headers()
            self.wfile.write(BODY * 3)
        elif name in ("cut", "changed") and first:
            self.answer(200, BODY[:1000] if name == "cut" else b"x" * 1000, len(BODY), ETag=tag)
        elif wanted and self.headers["If-Range"] == tag:
            start = int(wanted.removeprefix("bytes=").rstrip("-"))
            self.answer(206, BODY[start:], **{"Content-Range": f"bytes {start}-{len(BODY) - 1}/{len(BODY)}"})
        else:
            if name.startswith("together"):
                server.meeting.wait(5)
            self.answer(200, server.files.get(name, BODY * (3 if name == "large" else 1)), ETag=tag)

    def answer(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length or len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hits, server.ranges, server.files = Counter(), [], {}
        server.closing, server.meeting = threading.Event(), threading.Barrier(3)
        server.handle_error = lambda *_: None  # the client hangs up on what is too large
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def download(server, folder, names, *options):
    urls = [name if ":" in name else server.url + name for name in names]
    rows = [
        {"ID": n, "content": "文章", "title": "标题", "video_url": url, "Up_num": 3}
        for n, url in enumerate(urls)
    ]
    (folder / "train.json").write_text(json.dumps(rows))
    return fastdims("download", folder / "train.json", "--out", folder / "out", *options)


def fetched(folder):
    rows = read_rows(folder / "out/train.jsonl")
    return [(folder / "out" / row["video"]).read_bytes() if "video" in row else None for row in rows]


def test_redirects_retries_and_broken_transfers_end_in_whole_files(server, tmp_path):
    names = ["good", "good", "to-good", "busy", "cut", "changed", "视频 1"]
    assert download(server, tmp_path, names, "--allow-private").code == 0
    assert fetched(tmp_path) == [BODY] * len(names)
    assert server.ranges.count("bytes=1000-") == 2
    assert server.hits["good"] == 2  # once for both rows, once by the redirect
    server.hits.clear()
    assert download(server, tmp_path, names, "--allow-private").code == 0
    assert not server.hits


def test_a_later_run_resumes_within_a_file(server, tmp_path):
    download(server, tmp_path, ["good", "cut"], "--allow-private", "--retries=0")
    assert fetched(tmp_path) == [BODY, None]
    download(server, tmp_path, ["good", "cut"], "--allow-private")
    assert fetched(tmp_path) == [BODY, BODY]
    assert server.ranges[-1] == "bytes=1000-"


def test_downloads_overlap(server, tmp_path):
    download(server, tmp_path, [f"together{n}" for n in range(3)], "--allow-private", "--retries=0")
    assert fetched(tmp_path) == [BODY] * 3


def test_dead_links_are_listed_and_their_rows_keep_their_text(server, tmp_path):
    causes = {
        "gone": "HTTP 404",
        "silent": "timed out",
        "page": "web page",
        "large": "limit",
        "endless": "limit",
        "to-loop": "HTTP 302",
        "to-file": "HTTP 302",
        "to-ftp": "not an http",
        Path(__file__).as_uri(): "not an http",
    }
    options = "--allow-private", "--timeout=1", "--retries=0", "--max-megabytes=0.2"
    done = download(server, tmp_path, ["good", *causes], *options)
    assert (done.code, fetched(tmp_path)) == (0, [BODY] + [None] * len(causes))
    assert "9 links are dead" in done.out
    listed = read_rows(tmp_path / "out/train.dead.jsonl")
    for number, (entry, cause) in enumerate(zip(listed, causes.values(), strict=True), 2):
        assert entry["row"] == number and cause in entry["cause"]
    assert len([file for file in (tmp_path / "out/media").rglob("*") if file.is_file()]) == 1


def test_private_addresses_are_not_asked_by_default(server, tmp_path):
    done = download(server, tmp_path, ["good"])
    assert done.code == 1 and "--allow-private" in done.err
    assert not server.hits


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_name_cannot_change_its_address_after_the_check(server, tmp_path, monkeypatch, scheme):
    """Lookups and connections are both stand-ins here, so nothing is sent."""
    answers, dialled = iter([["1.2.3.4", "1.2.3.5"]]), []

    def look_up(*_):
        return [(0, 0, 0, "", (address, 0)) for address in next(answers, ["127.0.0.1"])]

    def connect(address, *_):
        dialled.append(address)
        raise ConnectionRefusedError

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(socket, "create_connection", connect)
    assert download(server, tmp_path, [f"{scheme}://videos.test:81/a"], "--retries=0").code == 1
    assert dialled == [("1.2.3.4", 81), ("1.2.3.5", 81)]


def test_a_checked_name_is_fetched_from_its_address(server, tmp_path, monkeypatch):
    """The fixture's server stands in for a public one."""
    monkeypatch.setattr(guard, "_public_addresses", lambda host: ["127.0.0.1"])
    assert download(server, tmp_path, [f"http://videos.test:{server.server_port}/to-good"]).code == 0
    assert fetched(tmp_path) == [BODY]


def test_from_the_release_to_prepared_data_with_no_other_request(server, tmp_path):
    rows = []
    for row in video_rows()[:2]:
        links = {"video_url": Path(row["video"]), "image_url": Path(row["cover"])}
        server.files |= {file.name: file.read_bytes() for file in links.values()}
        rows.append(
            {"content": row["content"], "title": row["title"]}
            | {k: server.url + f.name for k, f in links.items()}
        )
    (tmp_path / "train.json").write_text("\n".join(map(json.dumps, rows)))
    assert fastdims("prepare", tmp_path / "train.json", "--out", tmp_path / "prepared").code == 1
    assert not server.hits
    fastdims("download", tmp_path / "train.json", "--out", tmp_path, "--allow-private")
    done = fastdims("prepare", tmp_path / "train.jsonl", "--out", tmp_path / "prepared", *as_options(PIXELS))
    assert "2 with frames, 2 with a cover, 0 skipped" in done.out
    assert server.hits.total() == 4
