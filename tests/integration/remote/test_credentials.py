"""Each source of S3 credentials, its renewal, and how it fails."""

import contextlib
import json
import subprocess
import sys
import threading
import time

import pytest
from command_line import put, steps
from credential_server import KINDS, Issuer
from harness import PATIENCE_S, ROOT, wait_until
from remotes import large
from s3_server import SECRET, Proxy, Reply, refusal

TRAINER = """
import sys, ckptd
run = ckptd.Run(sys.argv[1], mirror=sys.argv[2])
for step, line in enumerate(sys.stdin):
    run.save(step, {"step": step})
    if line == "wait\\n":
        run.wait()
    print(step, flush=True)
"""


@pytest.fixture
def issuer(tmp_path, proxy):
    with Issuer(tmp_path / "aws") as made:
        proxy.handle = made.check
        yield made


@pytest.mark.unsanitized("loads libckpt into Python")
def test_a_mirror_goes_on_through_expiries_of_every_kind(store, seaweed, s3, tmp_path):
    """One trainer for each kind, all at once, so that they share the waits for an expiry."""
    issuers, trainers, is_open = {}, {}, threading.Event()
    is_open.set()

    def save(step, line="wait\n"):
        for trainer in trainers.values():
            print(line, end="", file=trainer.stdin, flush=True)
        for kind, trainer in trainers.items():
            assert trainer.stdout.readline() == f"{step}\n", kind

    store.start()
    with contextlib.ExitStack() as stack:
        for kind in KINDS:
            issuer = issuers[kind] = stack.enter_context(Issuer(tmp_path / kind, lifetime_s=2))
            proxy = stack.enter_context(Proxy(seaweed))
            proxy.handle = lambda r, check=issuer.check: is_open.wait(PATIENCE_S) and check(r)
            env = issuer.environment(kind, store.env | {"AWS_ENDPOINT_URL": proxy.url})
            env["PYTHONPATH"] = str(ROOT / "client/python")
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            command = [sys.executable, "-c", TRAINER, kind, s3]
            trainers[kind] = stack.enter_context(subprocess.Popen(command, env=env, **pipes))
            stack.callback(trainers[kind].kill)
        save(0)
        for step in 1, 2, 3:
            last = max(keys.expires for each in issuers.values() for keys in each.issued.values())
            time.sleep(max(0, last - time.time()))
            for issuer in issuers.values():
                issuer.expire()
            save(step)

        # Keys that say when they expire were renewed without a request being turned away.
        late = {kind for kind, issuer in issuers.items() if issuer.late_requests}
        assert late == {"file", "exported"}

        # The agents outlive their trainers, and keys that end sooner than they said.
        is_open.clear()
        save(4, "leave\n")
        for kind, trainer in trainers.items():
            trainer.kill()
            trainer.wait()
            issuers[kind].expire()
        is_open.set()
        for kind in KINDS:
            wait_until(
                lambda k=kind: len(steps(store, k, "--remote", s3)) == 5, f"{kind} is copied"
            )


def test_a_process_keeps_its_keys_from_one_push_to_the_next(store, s3, proxy, issuer):
    for step in 1, 2, 3:
        put(store, "run", step)
    store.ckpt("mirror", "run", "--to", s3, env=issuer.environment("process", store.env))
    assert proxy.count("put") > 3
    assert len(issuer.issued) <= 2  # the command has fetched keys once, and so has its agent


def test_the_threads_of_an_upload_share_one_renewal(store, s3, proxy, issuer, seed):
    both = threading.Barrier(2, issuer.expire, PATIENCE_S)

    def handle(request):
        if request.kind == "part" and len(issuer.issued) == 1:
            both.wait()
        return issuer.check(request)

    put(store, "run", 1, files=large(seed))
    proxy.handle = handle
    store.ckpt("push", "run", s3, env=issuer.environment("container", store.env))
    assert (len(issuer.issued), issuer.late_requests) == (2, 2)


def test_keys_stay_in_use_while_their_source_is_down(store, s3, proxy, issuer):
    def handle(request):
        """The first request outlasts the keys' stated life, so that the next finds them due."""
        issuer.handle = lambda request: Reply(503, {}, b"")
        time.sleep(max(0, issuer.signer(request).expires - time.time()))
        return issuer.check(request)

    put(store, "run", 1)
    issuer.lifetime_s, proxy.handle = 2, handle
    store.ckpt("push", "run", s3, env=issuer.environment("container", store.env))
    assert len(issuer.issued) == 1 < len(issuer.seen)


def test_a_service_that_stumbles_is_asked_again(store, s3, issuer):
    faults = []
    issuer.handle = lambda request: faults.pop() if faults else issuer.answer(request)
    issuer.gives_tokens = False
    for kind, fault in {
        "web-identity": refusal(400, "IDPCommunicationError"),
        "container": None,
        "instance": Reply(429, {}, b""),
    }.items():
        faults.append(fault)
        store.ckpt("ls", "--remote", s3, env=issuer.environment(kind, store.env))
        assert not faults


def test_an_emptied_file_does_not_hand_over_to_the_machines_role(store, s3, proxy, issuer):
    def handle(request):
        (issuer.folder / "credentials").write_text("")
        return refusal(400, "ExpiredToken")

    proxy.handle = handle
    env = issuer.environment("instance", store.env)
    issuer.write_keys()
    assert "has none any more" in store.ckpt("ls", "--remote", s3, env=env, status=2).stderr
    assert issuer.seen == []


def test_each_failure_names_its_source_and_shows_no_secret(store, s3, proxy, issuer):
    def says(words, kind, *options, program=None, **settings):
        env = issuer.environment(kind, store.env) | {"AWS_MAX_ATTEMPTS": "1"} | settings
        if program:
            (issuer.folder / "get keys").write_text(f"#!/bin/sh\n{program}\n")
        said = store.ckpt("ls", "--remote", s3, *options, env=env, status=2).stderr
        assert words in said and SECRET not in said

    def printing(**fields):
        keys = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": SECRET}
        return f"echo '{json.dumps(keys | fields)}'"

    program = f"echo {SECRET}; echo 'sign in first' >&2; exit 3"
    says("get keys exited with status 3: sign in first", "process", program=program)
    says('profile "lab": its answer is not JSON', "process", program=f"echo {SECRET}")
    says('lacks "Version": 1', "process", program=printing(Version=2))
    says("has no AccessKeyId", "process", program=printing(AccessKeyId=None))
    says("a quote", "process", program=printing(AccessKeyId='"a"'))
    says("Expiration is no time", "process", program=printing(Expiration="tomorrow"))
    says("prints more than", "process", program="while :; do printf %1000s; done")
    says("timed out", "process", "--timeout=0.2", program="exec sleep 1000")
    says('SSO session of profile "lab": cannot run aws', "sso", PATH="/missing")
    says(
        "role/trainer: cannot read /missing", "web-identity", AWS_WEB_IDENTITY_TOKEN_FILE="/missing"
    )
    (issuer.folder / "token").write_text(SECRET)
    says("HTTP 400 InvalidIdentityToken", "web-identity")
    says("answers HTTP 401: wrong token", "container")
    url = issuer.url.replace("http://", "https://me:password@")
    says("cannot reach 127.0.0.1:", "container", AWS_CONTAINER_CREDENTIALS_FULL_URI=url)
    (issuer.folder / "token").write_text("two\nlines")
    says("is not one line", "container")
    issuer.gives_tokens = False
    says("HTTP 403", "instance", AWS_EC2_METADATA_V1_DISABLED="true")
    issuer.handle = lambda request: None
    says("there are no S3 credentials", "instance")
    assert proxy.seen == []

    proxy.handle = lambda request: refusal(400, "ExpiredToken")
    says("from the environment (ExpiredToken), and no others", "exported", program="exit 1")

    # A wrong secret is a mistake to report, and no reason to act as someone else.
    proxy.handle = lambda request: refusal(403, "SignatureDoesNotMatch")
    says("check the access key", "exported", program="exit 1")
