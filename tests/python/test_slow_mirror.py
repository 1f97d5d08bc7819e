"""A mirror so slow that each checkpoint is gone before the mirror has answered one request."""

import threading

import ckptd
from ckptd._native.library import library
from harness import wait_until
from s3_server import asks


def test_a_mirror_that_is_slower_than_the_saves_gets_checkpoints(store, s3, proxy):
    lock, saves, commits = threading.Lock(), [], []

    def replace_the_newest(request):
        with lock:
            commits.extend([request.key] * asks("put", ".commit")(request))
            if len(commits) < 2:
                saves.append(run.save(len(saves), {"a": len(saves)}))
                run._change(library().remove, f"id:{saves[-2].id}", False, True)
        return request.forward()

    with ckptd.Run("r", mirror=s3) as run:
        saves.append(run.save(0, {"a": 0}))
        run.wait()
        with lock:
            proxy.handle = replace_the_newest
            saves.append(run.save(1, {"a": 1}))
        wait_until(lambda: len(commits) >= 2, "two copies while the saves go on")
