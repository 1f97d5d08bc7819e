"""What the mirror's agent must do in particular situations, which random histories seldom reach."""

from command_line import put


def test_the_daemon_outlives_the_reads_of_a_mirrored_run(store, tmp_path):
    daemon = store.start()
    for step in range(12):
        put(store, "run", step)
        store.ckpt("mirror", "run", "--to", tmp_path / "mirror")
    store.stop()
    assert daemon.wait() == 0
