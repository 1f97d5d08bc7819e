"""The harness can fail, and no sync is needless: without any one of them, a promise breaks.

A site is a call in the source, taken once for each kind of file that it syncs.
"""

import errno

import pytest
from client_scenarios import CLIENT_SCENARIOS
from disk import INDEX_PAGES, KEEP_INDEX, LOSE_ALL, LOSE_LOG, ONLY_REMOVALS, FrontCut, RandomCut
from life import Broken
from machine import LASTING, ONCE, UNTIL_FREED
from scenarios import COMPACT, GC, SCENARIOS, START, history, remove, saves, state
from sweeps import Fault, after_fault, calls_of, telling
from sync_sites import CLIENT, DAEMON, origin, site_of, syncing_functions

# Each of these gives lives, and which of their points to cut at.


def plainly(sweeper, recorded):
    yield recorded, telling


def at_the_end(sweeper, recorded):
    yield recorded, lambda points: telling(points)[-1:]


def within_a_copy(sweeper, recorded):
    yield recorded, lambda points: [point for point in points if is_copying(point.past[-1])]


def after_a_gc(sweeper, recorded):
    yield recorded, lambda points: [point for point in telling(points) if point.step is GC][-1:]


def is_copying(event):
    """From SQLite's log into its main file."""
    return event.kind == "write" and event.path.endswith(".db")


def before_syncs(recorded, path):
    events = recorded.machine.events
    chosen = [n for n, e in enumerate(events) if e.kind == "sync" and e.path.endswith(path)]
    return [point for point in recorded.points() if len(point.past) in chosen]


def killed_before(path, then=plainly):
    def lives(sweeper, recorded):
        for point in before_syncs(recorded, path):
            yield from then(sweeper, sweeper.restart(point))

    return lives


def pruned_after_a_killed_push(sweeper, recorded):
    prune, _ = recorded.steps[-1]
    yield sweeper.restart(before_syncs(recorded, "/commits")[0], [prune]), telling


def after_failed(kind, path, error, spell, then):
    """Cuts after the calls that `then` picks."""

    def choose(points):
        return [point for point in after_fault(points) if then(point.past[-1])]

    def lives(sweeper, recorded):
        calls = calls_of(recorded)
        sweeper.chance.shuffle(calls)
        for step, number, event in calls:
            if event.by_sqlite and event.kind == kind and event.path.endswith(path):
                yield sweeper.fail(recorded, Fault(step, number, error, spell)), choose

    return lives


half_copied_index = after_failed(
    "write", ".db", errno.ENOSPC, LASTING, then=lambda event: event.kind == "unlink"
)
nameless_log = after_failed("sync", "/store", errno.EIO, ONCE, then=is_copying)

# A scenario, where to look in it, and perhaps which of the cuts to try. These only save time.
WITNESSES = {
    "sync_parents: .": ("first_save", plainly),
    "sync_parents: data": ("first_save", plainly),
    "open_sections: store": ("first_save", plainly),
    "settle_format: format": ("first_save", plainly),
    "draft_publish: packs": ("save_with_retention", plainly),
    "draft_publish: manifests": ("save_with_retention", plainly),
    "draft_publish: runs": ("tag_and_policy", plainly),
    "draft_publish: commits": ("tag_and_policy", plainly),
    "draft_publish: damage": ("mark_and_heal_damage", plainly),
    "pack_publish: packs": ("compact", plainly),
    "catalog_write_commit: manifests": ("thin", plainly),
    "json_file_write: runs": ("tag_and_policy", plainly),
    "json_file_write: commits": ("tag_and_policy", plainly),
    "json_file_write: damage": ("mark_and_heal_damage", plainly),
    "catalog_delete: commits": ("delete", plainly),
    "catalog_delete_run: runs": ("delete", plainly),
    "reclaim_packs: packs": ("collect_garbage", plainly),
    "recovery_seal: manifests": ("delete", at_the_end, *map(RandomCut, range(40))),
    "compare_section: packs": ("delete_the_newest", killed_before("/packs")),
    "compare_section: runs": ("tag_and_policy", killed_before("/runs")),
    "compare_section: commits": ("tag_and_policy", killed_before("/commits")),
    "remove_files: store": ("save_of_several_parts", half_copied_index, KEEP_INDEX),
    "sync_name: store": ("save_of_several_parts", nameless_log, LOSE_LOG),
    "SQLite: index.db": ("save_of_several_parts", after_a_gc, *map(FrontCut, INDEX_PAGES)),
    "SQLite: index.db-wal": ("save_of_several_parts", within_a_copy, LOSE_LOG),
}

# These make nothing durable. They have a full disk hand out the blocks of the emptied reserve.
FREEING = {
    "rewrite": [START, *saves({n: state(n, 1 << 15) for n in (1, 2)}), remove(1)],
    "release_with_reserve": [START, *saves(history(4, 1 << 14)), COMPACT, remove(2)],
}


# Likewise for ckpt. The few states that these lead to are tried with the sync too.
CLIENT_WITNESSES = {
    "folders_make: .": ("first_push", at_the_end),
    "folders_make: remote": ("first_push", at_the_end),
    "folders_make: run": ("first_push", at_the_end),
    "folder_put: a file in parts": ("first_push", at_the_end),
    "folder_put: a file in commits": ("first_push", at_the_end),
    "folder_put: parts": ("upload", at_the_end),
    "folder_put: commits": ("first_push", at_the_end),
    "push_once: parts": ("upload", killed_before("/parts", at_the_end)),
    "commit_write: parts": ("first_push", killed_before("/parts", at_the_end)),
    "attempt_commit: commits": ("first_push", killed_before("/commits", at_the_end)),
    "commits_settle: commits": ("replace_the_only_one", pruned_after_a_killed_push),
    "path_remove: commits": ("tag_and_remove", at_the_end),
    "path_remove: parts": ("tag_and_remove", at_the_end),
    "draft_sync: a file in out": ("get", at_the_end),
    "target_commit: down": ("get", at_the_end),
    "made_finish: deep": ("get", at_the_end),
    "folder_make_below: deep": ("get", killed_before("/down", at_the_end)),
    "ancestors_sync: .": ("get", at_the_end),
    "ancestors_sync: new": ("get", at_the_end),
    "stale_visit: out": ("export_over_other_shards", at_the_end),
}


def functions_in(witnesses):
    return {site.split(":")[0] for site in witnesses}


def test_every_sync_in_the_source_has_a_witness():
    assert syncing_functions(DAEMON) == sorted(functions_in(WITNESSES) - {"SQLite"} | set(FREEING))

    # That one syncs a file, and then its folder.
    assert syncing_functions(CLIENT) == sorted([*functions_in(CLIENT_WITNESSES), "folder_put"])


def expect_breach(sweeper, program, site, lives, cuts):
    def left_out(sync, later):
        return site_of(program, sync, later) == site

    for life, choose in lives:
        for usual in sweeper.states(choose(life.points()), cuts):
            if program is CLIENT:
                sweeper.check(usual)
        for left in sweeper.states(choose(life.points(left_out)), cuts):
            try:
                sweeper.check(left)
            except Broken as broken:
                print(broken)
                sweeper.counts = {"sync sites whose removal was caught": 1}
                return
    pytest.fail("every promise held")


@pytest.mark.parametrize("site", WITNESSES)
def test_a_cut_breaks_a_promise_without(sweeper, site):
    name, lives, *cuts = WITNESSES[site]
    expect_breach(sweeper, DAEMON, site, lives(sweeper, sweeper.record(SCENARIOS[name]())), cuts)


@pytest.mark.parametrize("site", CLIENT_WITNESSES)
def test_a_cut_breaks_a_promise_of_ckpt_without(client_sweeper, site):
    name, lives = CLIENT_WITNESSES[site]
    recorded = client_sweeper.record(CLIENT_SCENARIOS[name](client_sweeper.source))
    cuts = [LOSE_ALL, ONLY_REMOVALS]
    expect_breach(client_sweeper, CLIENT, site, lives(client_sweeper, recorded), cuts)


@pytest.mark.parametrize("function", FREEING)
def test_gc_on_a_full_disk_is_stuck_without(sweeper, function):
    def collect(skipped_caller):
        with sweeper.prepare(FREEING[function]) as life:
            assert life.do(START)
            life.machine.set_fault(errno.ENOSPC, UNTIL_FREED, skipped_caller=skipped_caller)
            return life.do(GC), life

    done, life = collect(0)
    assert done, life.refusal
    syncs = (e for e in life.machine.events if e.kind == "sync" and not e.by_sqlite)
    done, life = collect(dict(origin(DAEMON, sync.callers) for sync in syncs)[function])
    assert not done and "no room" in str(life.refusal)
    sweeper.counts["sync sites whose removal was caught"] += 1
