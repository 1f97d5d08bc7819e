noinst_LTLIBRARIES += daemon/libdaemon.la
daemon_libdaemon_la_LIBADD = $(EVENT_LIBS) $(SQLITE_LIBS) $(ZSTD_LIBS) $(JANSSON_LIBS)
daemon_libdaemon_la_SOURCES = \
	daemon/arguments.c daemon/arguments.h \
	daemon/config.c daemon/config.h \
	daemon/config_file.c \
	daemon/io_priority.c daemon/io_priority.h \
	daemon/log.c daemon/log.h \
	daemon/core/agents.c daemon/core/agents.h \
	daemon/core/caller.c daemon/core/caller.h \
	daemon/core/catalog.c daemon/core/catalog.h \
	daemon/core/chain.c daemon/core/chain.h \
	daemon/core/chunk.c daemon/core/chunk.h \
	daemon/core/digest_map.c daemon/core/digest_map.h \
	daemon/core/thread_cache.c daemon/core/thread_cache.h \
	daemon/core/failures.c daemon/core/failures.h \
	daemon/core/health.c daemon/core/health.h \
	daemon/core/holds.c daemon/core/holds.h \
	daemon/core/kept.c daemon/core/kept.h \
	daemon/core/pool.c daemon/core/pool.h \
	daemon/core/service.c daemon/core/service.h \
	daemon/core/space.c daemon/core/space.h \
	daemon/core/usage.c daemon/core/usage.h \
	daemon/core/window.c daemon/core/window.h \
	daemon/index/checked_vfs.c \
	daemon/index/checkpoints.c \
	daemon/index/chunk_row.c daemon/index/chunk_row.h \
	daemon/index/chunks.c \
	daemon/index/database.h \
	daemon/index/history.c \
	daemon/index/index.c daemon/index/index.h \
	daemon/index/key_table.c daemon/index/key_table.h \
	daemon/index/manifests.c \
	daemon/index/owners.c \
	daemon/index/query.c daemon/index/query.h \
	daemon/index/runs.c \
	daemon/index/schema.c \
	daemon/index/snapshot.c daemon/index/snapshot.h \
	daemon/index/totals.c \
	daemon/index/txn.c daemon/index/txn.h \
	daemon/read/reader.c \
	daemon/read/restore.c daemon/read/restore.h \
	daemon/read/encoded.c daemon/read/encoded.h \
	daemon/runs/amend.c daemon/runs/amend.h \
	daemon/runs/describe.c daemon/runs/describe.h \
	daemon/runs/fork.c daemon/runs/fork.h \
	daemon/runs/mirror.c daemon/runs/mirror.h \
	daemon/runs/prune.c daemon/runs/prune.h \
	daemon/runs/resolve.c daemon/runs/resolve.h \
	daemon/runs/sql.c daemon/runs/sql.h \
	daemon/runs/status.c \
	daemon/runs/thin.c daemon/runs/thin.h \
	daemon/runs/trouble.c daemon/runs/trouble.h \
	daemon/save/save.c daemon/save/save.h \
	daemon/save/save_admit.c \
	daemon/save/save_chunks.c \
	daemon/save/save_commit.c \
	daemon/save/save_health.c \
	daemon/save/save_lineage.c \
	daemon/server/connection.c \
	daemon/server/handover.c daemon/server/handover.h \
	daemon/server/listener.c daemon/server/listener.h \
	daemon/server/mirror.c \
	daemon/server/records.c \
	daemon/server/runs.c \
	daemon/server/server.c daemon/server/server.h \
	daemon/server/session.c daemon/server/session.h \
	daemon/server/transfers.c \
	daemon/store/commit.c daemon/store/commit.h \
	daemon/store/damage_file.c daemon/store/damage_file.h \
	daemon/store/fs.c daemon/store/fs.h \
	daemon/store/json_file.c daemon/store/json_file.h \
	daemon/store/manifest.c daemon/store/manifest.h \
	daemon/store/pack.h \
	daemon/store/pack_reader.c \
	daemon/store/pack_writer.c \
	daemon/store/record.c daemon/store/record.h \
	daemon/store/reserve.c daemon/store/reserve.h \
	daemon/store/run_file.c daemon/store/run_file.h \
	daemon/store/section.c daemon/store/section.h \
	daemon/store/stamp.c daemon/store/stamp.h \
	daemon/store/store.c daemon/store/store.h \
	daemon/upkeep/compact.c daemon/upkeep/compact.h \
	daemon/upkeep/compact_encode.c \
	daemon/upkeep/compact_guard.c \
	daemon/upkeep/compact_match.c \
	daemon/upkeep/compact_recode.c \
	daemon/upkeep/compact_release.c \
	daemon/upkeep/compact_series.c \
	daemon/upkeep/compact_work.h \
	daemon/upkeep/gc.c daemon/upkeep/gc.h \
	daemon/upkeep/gc_rewrite.c \
	daemon/upkeep/recovery.c daemon/upkeep/recovery.h \
	daemon/upkeep/recovery_packs.c \
	daemon/upkeep/verify.c daemon/upkeep/verify.h

bin_PROGRAMS += ckptd
ckptd_SOURCES = daemon/main.c
ckptd_LDADD = daemon/libdaemon.la daemon/codec/libcodec.la proto/libproto.la
