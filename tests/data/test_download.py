"""Every link here leads to the server that the fixture starts on loopback."""

import gzip
import io
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from fastdims.data import guard
from fastdims.io.outputs import locked
from tests.corpora import PIXELS, as_options, fastdims, read_rows, video_rows


def video(format="matroska", seed=0):
    with av.open(data := io.BytesIO(), "w", format) as container:
        stream = container.add_stream("mpeg4", 10, width=64, height=64)
        for picture in np.random.default_rng(seed).integers(0, 256, (30, 64, 64, 3), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())
    return data.getvalue()


BODY, OTHER = video(), video(seed=1)
YESTERDAY = formatdate(time.time() - 86400, usegmt=True)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.strip("/")
        server.hits[name] += 1
        first, wanted = server.hits[name] == 1, self.headers["Range"]
        server.ranges.append(wanted)
        tag = '"new"' if name == "changed" and not first else '"old"'
        if script := server.scripts.get(name):
            status, body, headers = script.pop(0)
            server.asked.append(self.headers)
            self.send_response(status)
            for header, value in headers.items():
                self.send_header(header.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(body)
        elif name == "gone" or (name == "busy" and first):
            self.answer(404 if name == "gone" else 503)
        elif name.startswith("to-"):
            targets = {"to-good": "/good", "to-loop": "/to-loop", "to-file": Path(__file__).as_uri()}
            self.answer(302, Location=targets.get(name, f"ftp://127.0.0.1:{server.server_port}/good"))
        elif name == "silent":
            server.is_asked.set()
            server.closing.wait(60)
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
        server.scripts, server.asked, server.is_asked = {}, [], threading.Event()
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
    options = "--allow-private", "--timeout=1", "--retries=0", f"--max-megabytes={2 * len(BODY) / 2**20}"
    done = download(server, tmp_path, ["good", *causes], *options)
    assert (done.code, fetched(tmp_path)) == (0, [BODY] + [None] * len(causes))
    assert "9 links are dead" in done.out
    listed = read_rows(tmp_path / "out/train.dead.jsonl")
    for number, (entry, cause) in enumerate(zip(listed, causes.values(), strict=True), 2):
        assert entry["row"] == number and cause in entry["cause"]
    assert len([file for file in (tmp_path / "out/media").rglob("*") if file.is_file()]) == 1


def start_of(body, **headers):
    return 200, body[:1000], {"Content_Length": len(body)} | headers


def part_of(body, start, end=None, **headers):
    span = f"bytes {start}-{(end or len(body)) - 1}/{len(body)}"
    return 206, body[start:end], {"Content_Range": span, "Content_Length": len(body[start:end])} | headers


def whole(body, **headers):
    return 200, body, {"Content_Length": len(body)} | headers


CODED = gzip.compress(BODY)
EXCHANGES = {
    "a part of another version": (
        [
            start_of(OTHER[: len(BODY)].ljust(len(BODY)), ETag='"a"'),
            part_of(BODY, 1000, ETag='"b"'),
            whole(BODY),
        ],
        [None, '"a"', None],
    ),
    "a part of another length": (
        [start_of(OTHER + b"0" * 9999, ETag='"a"'), part_of(BODY, 1000), whole(BODY)],
        [None, '"a"', None],
    ),
    "a weak tag": ([start_of(BODY, ETag='W/"a"', Last_Modified=YESTERDAY), whole(BODY)], [None, None]),
    "an old date": ([start_of(BODY, Last_Modified=YESTERDAY), part_of(BODY, 1000)], [None, YESTERDAY]),
    "a date that may be now": (
        [start_of(BODY, Last_Modified=formatdate(time.time() + 86400, usegmt=True)), whole(BODY)],
        [None, None],
    ),
    "parts with no validator": (
        [start_of(BODY, ETag='"a"'), part_of(BODY, 1000, 2000), part_of(BODY, 2000)],
        [None, '"a"', '"a"'],
    ),
    "gzip in two parts": (
        [start_of(CODED, ETag='"a"', Content_Encoding="gzip"), part_of(CODED, 1000)],
        [None, '"a"'],
    ),
}


@pytest.mark.parametrize("case", EXCHANGES)
def test_a_transfer_goes_on_only_within_one_version(server, tmp_path, case):
    answers, if_ranges = EXCHANGES[case]
    server.scripts["a"] = list(answers)
    download(server, tmp_path, ["a"], "--allow-private")
    assert fetched(tmp_path) == [BODY]
    assert [headers["If-Range"] for headers in server.asked] == if_ranges


@pytest.mark.parametrize("format", ["matroska", "mp4", "avi", "mpegts"])
def test_half_a_video_with_no_length_is_fetched_again(server, tmp_path, format):
    body = video(format)
    server.scripts["a"] = [(200, body[: len(body) // 2 + 1], {}), (200, body, {})]
    download(server, tmp_path, ["a"], "--allow-private")
    assert fetched(tmp_path) == [body]


def test_half_an_image_with_no_length_is_fetched_again(server, tmp_path):
    Image.effect_noise((64, 64), 50).save(image := io.BytesIO(), "JPEG")
    server.scripts["a"] = [(200, image.getvalue()[:1500], {}), (200, image.getvalue(), {})]
    download(
        server,
        tmp_path,
        ["a"],
        "--allow-private",
        "--column=image_url=video_url",
        "--column=video_url=up_num",
    )
    [row] = read_rows(tmp_path / "out/train.jsonl")
    assert (tmp_path / "out" / row["cover"]).read_bytes() == image.getvalue()


@pytest.mark.parametrize("body", [b"rate limited", b'<?xml version="1.0"?><Error>Expired</Error>', b""])
def test_an_error_page_is_not_kept_as_media(server, tmp_path, body):
    server.scripts["a"] = [whole(body, Content_Type="video/mp4")]
    download(server, tmp_path, ["good", "a"], "--allow-private")
    assert fetched(tmp_path) == [BODY, None]
    download(server, tmp_path, ["good", "a"], "--allow-private")
    assert fetched(tmp_path) == [BODY, BODY]


def test_the_size_limit_holds_for_decoded_bytes(server, tmp_path):
    server.scripts["a"] = [whole(gzip.compress(bytes(2**21)), Content_Encoding="gzip")]
    assert "limit" in download(server, tmp_path, ["a"], "--allow-private", "--max-megabytes=1").err


@pytest.mark.parametrize("as_date", [False, True])
def test_a_server_is_not_asked_again_before_its_retry_after(server, tmp_path, as_date):
    wait = formatdate(time.time() + 7200, usegmt=True) if as_date else "7200"
    server.scripts["a"] = [(503, b"", {"Retry_After": wait})]
    assert "asks for a wait" in download(server, tmp_path, ["a"], "--allow-private").err
    assert server.hits["a"] == 1


def test_international_host_names(server, tmp_path, monkeypatch):
    """The lookup is a stand-in, which gives the fixture's server."""
    looked_up = []
    monkeypatch.setattr(guard, "_public_addresses", lambda host: looked_up.append(host) or ["127.0.0.1"])
    location = f"http://bücher.test:{server.server_port}/good".encode().decode("latin-1")
    server.scripts["a"] = [(302, b"", {"Location": location})]
    download(server, tmp_path, [f"http://视频.test:{server.server_port}/a"])
    assert fetched(tmp_path) == [BODY]
    assert looked_up == [name.encode("idna").decode() for name in ("视频.test", "bücher.test")]


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_does_not_wait_for_a_silent_server(server, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"content": "Text", "video_url": server.url + "silent"}))
    # A shell starts its background jobs with SIGINT ignored.
    program = (
        "import signal; signal.signal(2, signal.default_int_handler); from fastdims.cli import main; main()"
    )
    options = [tmp_path / "a.json", "--out", tmp_path / "out", "--allow-private", "--timeout=600"]
    with subprocess.Popen([sys.executable, "-c", program, "download", *options]) as job:
        try:
            assert server.is_asked.wait(60)
            job.send_signal(signal.SIGINT)
            assert job.wait(30) == 130
        finally:
            job.kill()


def test_the_users_own_manifest_is_not_replaced(server, tmp_path):
    (tmp_path / "out").mkdir()
    (theirs := tmp_path / "out/train.jsonl").write_text('{"id": "1", "content": "Mine", "title": "T"}')
    done = download(server, tmp_path, ["good"], "--allow-private")
    assert done.code == 1 and "in the way" in done.err
    assert "Mine" in theirs.read_text() and not server.hits


def test_a_folder_from_before_the_record_resumes_and_loses_its_error_pages(server, tmp_path):
    download(server, tmp_path, ["good"], "--allow-private")
    [row] = read_rows(manifest := tmp_path / "out/train.jsonl")
    manifest.write_text(json.dumps({name: row[name] for name in ("id", "content", "title", "video")}))
    (tmp_path / "out" / row["video"]).write_text("rate limited")
    (tmp_path / "out/.fastdims.jsonl").unlink()
    assert download(server, tmp_path, ["good"], "--allow-private").code == 0
    assert fetched(tmp_path) == [BODY]


def test_every_column_is_kept(server, tmp_path):
    (tmp_path / "mine.mp4").write_bytes(BODY)
    linked = {"content": "A", "video_url": server.url + "good", "cover_index": 3, "Score": 0.5, "tags": ["x"]}
    local = {"content": "B", "video": "mine.mp4", "cover": "mine.jpg", "video_url": server.url + "gone"}
    (tmp_path / "train.json").write_text(json.dumps([linked, local]))
    fastdims("download", tmp_path / "train.json", "--out", tmp_path / "out", "--allow-private")
    first, second = read_rows(tmp_path / "out/train.jsonl")
    assert first.items() >= linked.items()
    assert second.items() >= (local | {"video": "../mine.mp4", "cover": "../mine.jpg"}).items()
    assert fetched(tmp_path) == [BODY, BODY]


def test_a_second_job_on_a_folder_is_refused(server, tmp_path):
    with locked(tmp_path / "out"):
        assert "another job" in download(server, tmp_path, ["good"], "--allow-private").err
    assert not server.hits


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
