"""Speaking S3: listings, ranges, regions, addressing and TLS."""

import os
import ssl
import subprocess

from command_line import put, steps
from remotes import (
    MIB,
    Bucket,
    fails,
    get,
    large,
    listed,
    push_steps,
    tensors,
    weights,
)
from s3_server import BUCKET, Proxy, Reply, refusal


def test_listings_are_followed_to_their_last_page(store, seaweed, s3, proxy):
    bucket = Bucket(seaweed, f"{s3}/a b&c+é%20<d>")
    push_steps(store, bucket, 1, 2, 3, 4, 5)
    for run in "abc":
        put(store, run, 1)
        store.ckpt("push", run, bucket.address)
    for key in bucket.keys(".part")[-5:-2]:
        bucket.begin_upload(key)
    tokens = []

    def handle(request):
        assert request.is_signed()
        tokens.append(request.query.get("continuation-token"))
        limit = {"list": {"max-keys": "2"}, "uploads": {"max-uploads": "2"}}
        return request.resign(**limit.get(request.kind, {}))

    proxy.handle = handle
    runs = store.json("ls", "--remote", bucket.address)
    assert {run["run"]: run["checkpoints"] for run in runs} == {"a": 1, "b": 1, "c": 1, "run": 5}
    assert len(set(tokens)) > 4
    store.ckpt("prune", "run", "--remote", bucket.address, "--keep-last=1")
    assert (len(bucket.keys()), bucket.unfinished()) == (8, [])


def test_reading_one_file_fetches_only_its_ranges(store, bucket, proxy, seed):
    files = large(seed) | tensors(w=weights(seed, 1))
    put(store, "run", 1, files=files)
    store.ckpt("push", "run", bucket.address)
    replies = []
    proxy.handle = lambda request: replies.append(reply := request.forward()) or reply
    restored = get(store, "run", "--remote", bucket.address, "--only=model*")
    assert restored == {"model.safetensors": files["model.safetensors"]}
    assert sum(len(reply.body) for reply in replies) < 3 * MIB


def test_a_killed_upload_is_pruned_on_minio(store, bucket, proxy):
    def handle(request):
        """MinIO takes the prefix of a listing of uploads for a whole key."""
        is_empty = request.kind == "uploads" and request.query.get("prefix")
        reply = Reply(200, {}, b"<ListMultipartUploadsResult/>") if is_empty else request.forward()
        reply.headers["server"] = "MinIO"
        return reply

    push_steps(store, bucket, 1, 2)
    neighbour = Bucket(bucket.seaweed, bucket.address + "-other")
    for remote in bucket, neighbour:
        remote.begin_upload(bucket.keys(".part")[0])
    proxy.handle = handle
    store.ckpt("prune", "run", "--remote", bucket.address, "--keep-last=1")
    assert (len(bucket.unfinished()), len(neighbour.unfinished())) == (0, 1)


def test_a_buckets_region_is_learnt_and_conditions_are_optional(store, bucket, proxy):
    def handle(request):
        if not request.is_signed(region="ap-south-1"):
            return refusal(301, "PermanentRedirect", **{"x-amz-bucket-region": "ap-south-1"})
        if "if-none-match" in request.headers:
            return refusal(501, "NotImplemented")
        return request.resign()

    proxy.handle = handle
    push_steps(store, bucket, 1)
    assert steps(store, "run", "--remote", bucket.address) == [1]


def test_virtual_host_addressing(store, bucket, proxy, tmp_path, monkeypatch):
    (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url.replace("127.0.0.1", "localhost"))
    push_steps(store, bucket, 1)
    assert len(listed(store, bucket)) == 1 and len(bucket.keys()) == 2
    assert not any(BUCKET in path for _, path in proxy.seen)


def test_tls_is_verified(store, other, seaweed, bucket, tmp_path, monkeypatch, seed):
    def certify(name, *options):
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "group:P-256", "-noenc"]
        command += ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*command, *options], cwd=tmp_path, check=True, capture_output=True)

    certify("ca")
    subprocess.run(["openssl", "rehash", tmp_path], check=True)
    certify("stranger")
    certify("leaf", "-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "leaf.pem", tmp_path / "leaf.key")
    put(store, "run", 1, files=(files := large(seed)))
    with Proxy(seaweed, tls) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        assert "cannot be verified" in fails(store, "push", "run", bucket.address)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "stranger.pem"))
        assert "cannot be verified" in fails(store, "push", "run", bucket.address)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url.replace("127.0.0.1", "localhost"))
        assert "cannot be verified" in fails(store, "push", "run", bucket.address)
        assert proxy.seen == []
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        store.ckpt("push", "run", bucket.address)
        assert get(other, "run", "--remote", bucket.address) == files
        monkeypatch.delenv("AWS_CA_BUNDLE")
        for name, value in {"FILE": tmp_path / "ca.pem", "DIR": f"/missing:{tmp_path}"}.items():
            with monkeypatch.context() as patch:
                patch.setenv(f"SSL_CERT_{name}", str(value))
                assert len(listed(store, bucket)) == 1

        # Another distribution's /etc, which has none of the paths that libcurl was built with.
        enter = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
        script = 'mount -t tmpfs none /etc && install -D ca.pem "$0" && ckpt ls --remote "$1"'
        for path in "ssl/certs/ca-certificates.crt", "pki/tls/certs/ca-bundle.crt", "ssl/cert.pem":
            command = [*enter, "sh", "-c", script, f"/etc/{path}", bucket.address]
            assert b"run" in subprocess.check_output(command, cwd=tmp_path)
