"""How long a stopping daemon waits for a save, by a clock that the test moves."""

import mmap
import os
import signal
import struct
import subprocess
import time

import pytest
from harness import PATIENCE_S, wait_until
from series import MIB, files, get
from wire import Wire

CAP_S, PACE_S = 600, 9

# libevent keeps its timers by the coarse clock, so the daemon goes on looking at this one.
CLOCK = """
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
static volatile long *now_s;
__attribute__((constructor)) static void attach(void)
{ now_s = mmap(0, 8, PROT_READ, MAP_SHARED, open(DIAL, O_RDONLY), 0); }
int clock_gettime(clockid_t id, struct timespec *now)
{
	if (id != CLOCK_MONOTONIC || !now_s)
		return syscall(SYS_clock_gettime, id, now);
	*now = (struct timespec){ *now_s };
	return 0;
}
"""


class Clock:
    """It stands still between calls of `advance`, for a process that has `env`."""

    def __init__(self, folder):
        dial, library = folder / "dial", folder / "clock.so"
        dial.write_bytes(struct.pack("l", int(time.monotonic()) + PATIENCE_S))
        with open(dial, "r+b") as file:
            self.now_s = memoryview(mmap.mmap(file.fileno(), 0)).cast("l")
        command = ["cc", "-shared", "-fPIC", f'-DDIAL="{dial}"', "-xc", "-o", library, "-"]
        subprocess.run(command, input=CLOCK, text=True, check=True)
        asan = f"{os.environ.get('ASAN_OPTIONS', '')}:verify_asan_link_order=0"
        self.env = os.environ | {"LD_PRELOAD": str(library), "ASAN_OPTIONS": asan}

    def advance(self, seconds):
        self.now_s[0] += seconds


@pytest.mark.parametrize("outcome", ["finished", "given up"])
def test_a_save_that_keeps_arriving_is_waited_for_ten_minutes(store, tmp_path, outcome):
    clock, pieces = Clock(tmp_path), CAP_S // PACE_S
    daemon = store.start(env=clock.env)
    with Wire(store) as writer:
        writer.begin("run", pieces * MIB + 1)
        daemon.send_signal(signal.SIGTERM)
        wait_until(lambda: not store.socket.exists(), "it stops listening")
        for _ in range(pieces):
            clock.advance(PACE_S)
            writer.send(bytes(MIB))

        # This is less than the patience that the last piece has earned.
        clock.advance(CAP_S % PACE_S - (outcome == "finished"))
        if outcome == "finished":
            writer.send(b"\0", last=True)
            assert writer.call("wait")["checkpoint"]["complete"]
        assert writer.is_closed()
    assert daemon.wait(PATIENCE_S) == 0
    if outcome == "finished":
        assert get(store, "run") == bytes(pieces * MIB + 1)
    else:
        assert store.json("ls") == [] and files(store, "drafts") == []
