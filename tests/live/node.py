"""The system that tests/live/run has booted, as the checks use it."""

import json
import re
import subprocess
from pathlib import Path

from harness import PATIENCE_S, ROOT

assert Path("/run/systemd/container").read_text() == "ckptd-live\n", "use tests/live/run"


def start(script, user="root", **options):
    """Starts a shell script in the user's home."""
    command = ["runuser", "-u", user, "--", "bash", "-ec", f"cd; {script}"]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, text=True, **options)


def shell(script, user="root", fails=False):
    """Gives its output, or if it is meant to fail, its errors."""
    child = start(script, user, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    output, errors = child.communicate(timeout=PATIENCE_S)
    assert bool(child.returncode) == fails, f"{script}\n{output}{errors}"
    return errors if fails else output.strip()


def steps(run, user, options=""):
    return [each["step"] for each in json.loads(shell(f"ckpt ls {run} --json {options}", user))]


def documented(page, heading, language):
    """The first block of that language after a heading in the docs."""
    text = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1]
    return re.search(rf"```{language}\n(.*?)```", text, re.S)[1]


def enable_service():
    """Follows the manual from where the programs are installed."""
    shell(documented("service.md", "Install", "sh").split("ldconfig\n")[1])


def remove_service():
    """Leaves the programs, and no trace that the service has run."""
    shell("""systemctl disable --now ckptd.service ckptd.socket ckptd-{prune,scrub}.timer
        rm -rf /run/ckptd /var/lib/ckptd /{etc,run}/systemd/system/ckptd*.d
        systemctl daemon-reload; systemctl reset-failed""")


def lines(path):
    return path.read_text().splitlines() if path.exists() else []
