"""A mock, on loopback, of all that gives out AWS credentials: STS, a container's agent, an
instance's metadata service, and the server behind a credential program."""

import hashlib
import json
import secrets
import sys
import time
from dataclasses import dataclass
from urllib.parse import parse_qsl

from s3_server import KEY_ID, SECRET, Proxy, Reply, refusal

ROLE = "arn:aws:iam::123456789012:role/trainer"
ROLES_PATH = "/latest/meta-data/iam/security-credentials/"
PROGRAM = """#!{python} -IS
import socket, sys
assert sys.argv[1:] == {arguments!r}, sys.argv
with socket.create_connection(("127.0.0.1", {port})) as server:
    server.sendall(b"GET /program HTTP/1.0\\r\\n\\r\\n")
    server.shutdown(socket.SHUT_WR)
    print(server.makefile().read().partition("\\n\\n")[2])
"""

KINDS = [
    *("process", "sso", "web-identity", "role", "role-of-instance", "container", "instance"),
    *("file", "exported"),
]


@dataclass
class Keys:
    id: str
    expires: int
    has_expired: bool = False

    @property
    def secret(self):
        return f"{SECRET}/{self.id}"

    @property
    def token(self):
        return f"token+{self.id}=="


class Issuer(Proxy):
    """Gives out keys, and as `check` stands before S3 to accept only those that still hold."""

    def __init__(self, folder, lifetime_s=3600):
        super().__init__(None)
        folder.mkdir()
        self.folder, self.lifetime_s, self.handle = folder, lifetime_s, self.answer
        self.issued, self.late_requests, self.gives_tokens = {}, 0, True
        self.rotate()

    def issue(self):
        keys = Keys(f"ASIA{secrets.token_hex(8)}", int(time.time()) + self.lifetime_s)
        return self.issued.setdefault(keys.id, keys)

    def rotate(self):
        """As Kubernetes replaces a pod's token."""
        self.token = f"eyJ+{secrets.token_hex(8)}"
        (self.folder / "token").write_text(self.token + "\n")

    def expire(self):
        """Ends all the keys so far, and renews what a platform or a tool keeps in files."""
        old = list(self.issued.values())
        self.rotate()
        if (self.folder / "credentials").exists():
            self.write_keys()
        for keys in old:
            keys.has_expired = True

    def write_keys(self):
        keys = self.issue()
        (self.folder / "credentials").write_text(
            f"[lab]\naws_access_key_id = {keys.id}\naws_secret_access_key = {keys.secret}\n"
            f"aws_session_token = {keys.token}\n"
        )

    def signer(self, request, **options):
        given = request.headers["authorization"].partition("Credential=")[2].partition("/")[0]
        keys = self.issued[given]
        assert request.is_signed(key=(keys.id, keys.secret), **options)
        assert request.headers["x-amz-security-token"] == keys.token
        return keys

    def check(self, request):
        if not self.signer(request).has_expired:
            return request.resign()
        self.late_requests += 1
        return refusal(400, "ExpiredToken")

    def fields(self, token_name, zone="Z", offset_s=0):
        keys = self.issue()
        expiration = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(keys.expires + offset_s))
        fields = {"AccessKeyId": keys.id, "SecretAccessKey": keys.secret, token_name: keys.token}
        return fields | {"Expiration": expiration + zone}

    def assume_role(self, request):
        form = dict(parse_qsl(request.body.decode()))
        assert request.headers["content-type"] == "application/x-www-form-urlencoded"
        assert (form["RoleArn"], form["Version"]) == (ROLE, "2011-06-15")
        assert form["RoleSessionName"]
        if form["Action"] == "AssumeRoleWithWebIdentity":
            if form["WebIdentityToken"] != self.token:
                return refusal(400, "InvalidIdentityToken", form["WebIdentityToken"])
        else:
            assert form["Action"] == "AssumeRole"
            digest = hashlib.sha256(request.body).hexdigest()
            assert request.headers["x-amz-content-sha256"] == digest
            if KEY_ID in request.headers["authorization"]:
                assert request.is_signed(service="sts")
            else:
                assert not self.signer(request, service="sts").has_expired
        text = "".join(f"<{k}>{v}</{k}>" for k, v in self.fields("SessionToken").items())
        return Reply(200, {}, f"<Result><Credentials>{text}</Credentials></Result>".encode())

    def answer(self, request):
        if not request.path.startswith("/"):
            return None
        if request.command == "POST":
            return self.assume_role(request)
        if request.key == "/program":
            fields = {"Version": 1} | self.fields("SessionToken", ".000+02:00", 7200)
        elif request.key == "/container":
            if request.headers["authorization"] != self.token:
                return Reply(401, {}, b"wrong token")
            fields = self.fields("Token")
        elif (request.command, request.key) == ("PUT", "/latest/api/token"):
            assert int(request.headers["x-aws-ec2-metadata-token-ttl-seconds"]) > 0
            return Reply(200, {}, b"session==") if self.gives_tokens else Reply(403, {}, b"")
        elif self.gives_tokens and request.headers["x-aws-ec2-metadata-token"] != "session==":
            return Reply(401, {}, b"")
        elif request.key == ROLES_PATH:
            return Reply(200, {}, b"trainer")
        else:
            assert request.key == ROLES_PATH + "trainer"
            fields = {"Code": "Success"} | self.fields("Token")
        return Reply(200, {}, json.dumps(fields).encode())

    def write_program(self, name, *arguments):
        text = PROGRAM.format(python=sys.executable, arguments=[*arguments], port=self.server_port)
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(0o755)

    def environment(self, kind, base):
        """`base` with this mock as the only source of credentials, of one of KINDS."""
        env = {name: value for name, value in base.items() if not name.startswith("AWS_")} | {
            "AWS_ENDPOINT_URL": base["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost"),
            "AWS_ENDPOINT_URL_STS": self.url.replace("127.0.0.1", "localhost"),
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": self.url,
            "AWS_EC2_METADATA_DISABLED": "false" if "instance" in kind else "true",
            "AWS_METADATA_SERVICE_TIMEOUT": "100",
            "AWS_SHARED_CREDENTIALS_FILE": str(self.folder / "credentials"),
            "AWS_CONFIG_FILE": str(self.folder / "config"),
            "AWS_PROFILE": "lab",
            # A machine's own services are asked directly. As a proxy, the mock drops them.
            "http_proxy": self.url,
            "no_proxy": "localhost",
        }
        profile, token_file = "", str(self.folder / "token")
        if kind in ("process", "exported"):
            self.write_program("get keys", "--for", "a b")
            profile = f'credential_process = "{self.folder}/get keys" --for "a b"'
        if kind == "exported":
            keys = self.issue()
            env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"] = keys.id, keys.secret
            env["AWS_SESSION_TOKEN"] = keys.token
        elif kind == "sso":
            words = "configure export-credentials --format process --profile lab"
            self.write_program("aws", *words.split())
            env["PATH"] = f"{self.folder}:{env['PATH']}"
            profile = "sso_session = lab\nsso_account_id = 123456789012\nsso_role_name = trainer"
        elif kind == "web-identity":
            env |= {"AWS_WEB_IDENTITY_TOKEN_FILE": token_file, "AWS_ROLE_ARN": ROLE}
        elif kind == "role":
            profile = f"role_arn = {ROLE}\nsource_profile = me\n[profile me]\n"
            profile += f"aws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}"
        elif kind == "role-of-instance":
            profile = f"role_arn = {ROLE}\ncredential_source = Ec2InstanceMetadata"
        elif kind == "container":
            env["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = f"{self.url}/container"
            env["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"] = token_file
        elif kind == "file":
            self.write_keys()
        (self.folder / "config").write_text(f"[profile lab]\n{profile}\n")
        return env
