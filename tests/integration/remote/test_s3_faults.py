"""S3's own ways of failing, injected by a proxy before a real server."""

import collections
import itertools
import signal
import socket
import threading

import pytest
from command_line import put
from harness import PATIENCE_S, wait_until
from remotes import (
    fails,
    flipped,
    get,
    large,
    start,
)
from s3_server import BUCKET, KEY_ID, SECRET, Reply, refusal


def cut(request):
    reply = request.forward()
    reply.cut = True
    return reply if reply.body else None


def garbled(request):
    if request.command == "PUT":
        request.body = flipped(request.body, len(request.body) // 2)
    reply = request.forward()
    if request.kind == "get" and reply.status == 206:
        reply.body = flipped(reply.body, len(reply.body) // 2)
    return reply


def inside_200(request):
    if request.kind == "get":
        return request.forward()
    return Reply(200, {}, b"  \n" + refusal(200, "InternalError").body)


FAULTS = {
    "500": lambda request: refusal(500, "InternalError"),
    "SlowDown": lambda request: refusal(503, "SlowDown"),
    "gateway": lambda request: Reply(502, {}, b"<html>Bad Gateway</html>"),
    "dropped": lambda request: None,
    "reply lost": lambda request: request.forward() and None,
    "reply cut": cut,
    "garbled": garbled,
    "error inside a 200": inside_200,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_kind_of_request_outlives_a_fault(store, other, bucket, proxy, seed, fault):
    counts = collections.defaultdict(itertools.count)

    def handle(request):
        is_records = request.kind == "get" and request.headers["range"][6:].index("-") > 3
        first = next(counts[request.kind, is_records]) == 0
        return FAULTS[fault](request) if first else request.forward()

    files = large(seed)
    put(store, "run", 1, files=files)
    proxy.handle = handle
    store.ckpt("push", "run", bucket.address)
    assert {kind for kind, _ in counts} >= {"get", "list", "create", "part", "complete", "put"}
    counts.clear()
    other.ckpt("pull", "run", bucket.address)
    assert get(other, "run") == files


def test_an_endpoint_that_has_never_answered_gets_all_its_tries(store, s3, proxy, monkeypatch):
    faults = [FAULTS["dropped"]] * 3 + [lambda request: refusal(400, "KMS.ThrottlingException")]
    proxy.handle = lambda request: faults.pop(0)(request) if faults else request.forward()
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "5")
    assert store.json("ls", "--remote", s3) == [] and not faults


def test_a_failing_upload_is_aborted(store, bucket, proxy, seed, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    put(store, "run", 1, files=large(seed))
    for kind, fault in {"part": "SlowDown", "complete": "error inside a 200"}.items():
        proxy.handle = lambda r, k=kind, f=fault: FAULTS[f](r) if r.kind == k else r.forward()
        assert "after 2 tries" in fails(store, "push", "run", bucket.address)
        assert (bucket.keys(), bucket.unfinished()) == ([], [])
    assert proxy.count("abort") == 2


@pytest.mark.parametrize("ending", ["timeout", "interrupt"])
def test_a_hung_upload_ends_and_is_aborted(store, bucket, proxy, seed, ending):
    over = threading.Event()
    proxy.handle = lambda r: over.wait(PATIENCE_S) and None if r.kind == "part" else r.forward()
    put(store, "run", 1, files=large(seed))
    push = start(store, "push", "run", bucket.address, *["--timeout=1"] * (ending == "timeout"))
    if ending == "interrupt":
        wait_until(lambda: proxy.count("part"), "a part is on its way")
        push.send_signal(signal.SIGINT)
    _, said = push.communicate(timeout=PATIENCE_S)
    over.set()
    assert "timed out" in said if ending == "timeout" else push.returncode == -signal.SIGINT
    assert bucket.keys() == [] and (bucket.unfinished() == [] or not proxy.count("part"))


def test_each_way_of_not_getting_through_has_its_own_message(store, s3, proxy, monkeypatch):
    def says(words, address=s3, **settings):
        with monkeypatch.context() as patch:
            for name, value in settings.items():
                patch.setenv(f"AWS_{name}", value)
            for command in (["push", "run"], ["pull", "run"], ["ls", "run", "--remote"]):
                assert words in fails(store, *command, address)

    put(store, "run", 1)
    says("rejects the credentials", SECRET_ACCESS_KEY=SECRET + "x")
    says("rejects the credentials", ACCESS_KEY_ID=KEY_ID + "X")
    says("no S3 credentials", ACCESS_KEY_ID="", SECRET_ACCESS_KEY="")
    says('no bucket "missing"', "s3://missing/runs")
    says("bucket's name", f"s3://{KEY_ID}:{SECRET}@{BUCKET}/runs")
    says("without a user", ENDPOINT_URL=proxy.url.replace("//", f"//{KEY_ID}:{SECRET}@"))
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{dead.getsockname()[1]}"
        says(f"cannot reach the S3 endpoint {url}", ENDPOINT_URL=url, MAX_ATTEMPTS="1")
    proxy.handle = lambda request: Reply(404, {}, b"<html>Not Found</html>")
    says("does not answer as S3")
    proxy.handle = lambda request: refusal(403, "RequestTimeTooSkewed")
    says("clock")
    proxy.handle = lambda request: refusal(400, "KMS.DisabledException")
    says("cannot use the KMS key")
    proxy.handle = lambda request: refusal(403, "AccessDenied", f"{request.headers} {SECRET}")
    says("may not GET", SESSION_TOKEN=SECRET + "-token")
