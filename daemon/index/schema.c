/* The index's tables. A change here needs a new INDEX_SCHEMA_VERSION and nothing else: an index of
 * another version is rebuilt. A column that is compared with an INTEGER one must be INTEGER too, or
 * SQLite uses no index on it. */
#include "daemon/index/database.h"

const char index_schema[] =
	"CREATE TABLE seal(value INTEGER NOT NULL);"
	"INSERT INTO seal VALUES (0);"

	/* `largest` is the size of its largest checkpoint, and `saved` the time of its last. */
	"CREATE TABLE run(number INTEGER PRIMARY KEY, uid NOT NULL, name NOT NULL, last_id, policy,"
	"  mirror, mark, checkpoints DEFAULT 0, logical_bytes DEFAULT 0, news DEFAULT 0,"
	"  exposures, largest DEFAULT 0, saved DEFAULT 0);"
	"CREATE INDEX run_name ON run(name, uid);"

	/* The scheduler's jobs that have run against this store. No file has them. */
	"CREATE TABLE job(uid, name, PRIMARY KEY(uid, name));"

	/* `lineage` is NULL unless it has cuts. A `partial` one has parts that this store lacks. */
	"CREATE TABLE checkpoint(run INTEGER, id, step, uuid, time, complete, nan, thinned,"
	"  unreadable, logical_bytes, mark, metrics, file, stage, position, lineage, best_step,"
	"  partial, PRIMARY KEY(run, id));"
	"CREATE INDEX checkpoint_order ON checkpoint(run, position, step, id);"
	"CREATE INDEX checkpoint_step ON checkpoint(run, step, complete, id);"
	"CREATE INDEX checkpoint_uuid ON checkpoint(run, uuid);"
	"CREATE INDEX checkpoint_unreadable ON checkpoint(run, id) WHERE unreadable;"
	"CREATE TRIGGER checkpoint_added AFTER INSERT ON checkpoint BEGIN"
	"  UPDATE run SET checkpoints = checkpoints + 1, last_id = max(last_id, new.id),"
	"    logical_bytes = logical_bytes + new.logical_bytes,"
	"    largest = max(largest, new.logical_bytes), saved = max(saved, new.time),"
	"    news = news + 1 WHERE number = new.run; END;"
	"CREATE TRIGGER checkpoint_removed AFTER DELETE ON checkpoint BEGIN"
	"  UPDATE run SET checkpoints = checkpoints - 1,"
	"    logical_bytes = logical_bytes - old.logical_bytes,"
	"    news = news + 1 WHERE number = old.run;"
	"  DELETE FROM tag WHERE run = old.run AND id = old.id;"
	"  UPDATE manifest SET cited = 0 WHERE run = old.run AND id = old.id; END;"

	"CREATE TABLE tag(run INTEGER, id, tag, number, PRIMARY KEY(run, id, tag)) WITHOUT ROWID;"
	"CREATE INDEX tag_name ON tag(run, tag, number);"

	/* `chunks` is -1 until the file has been read. */
	"CREATE TABLE manifest(number INTEGER PRIMARY KEY, uid, run INTEGER, id, cited,"
	"  file_bytes DEFAULT 0, chunks DEFAULT -1, counted DEFAULT 0, damaged DEFAULT 0);"
	"CREATE INDEX manifest_checkpoint ON manifest(run, id);"
	"CREATE INDEX manifest_unsettled ON manifest(cited) WHERE NOT cited OR counted != chunks;"
	"CREATE INDEX manifest_damaged ON manifest(uid) WHERE damaged;"

	/* `capacity` is what live_bytes comes to when no record is dead. */
	"CREATE TABLE pack(number INTEGER PRIMARY KEY, uid, file_bytes, capacity, whole, mark,"
	"  live_bytes DEFAULT 0);"
	"CREATE INDEX pack_dead ON pack(uid) WHERE live_bytes < capacity;"

	/* `refs` counts the places in manifests. A chunk without a record is damaged, in pack 0.
	 * Rows lie in the order in which they were saved, and are mostly met in that order again.
	 * Only `key`, a few bytes of the digest, lies in a digest's random order. A key that is in
	 * dead_key too names a row that is gone, or is another chunk's by now. */
	"CREATE TABLE chunk(row INTEGER PRIMARY KEY, uid, digest, refs, pack, offset,"
	"  footprint, base, base_key INTEGER, damaged, tried);"
	"CREATE TABLE chunk_key(key INTEGER, row INTEGER, PRIMARY KEY(key, row)) WITHOUT ROWID;"
	"CREATE TABLE dead_key(band INTEGER, row INTEGER, key INTEGER,"
	"  PRIMARY KEY(band, row, key)) WITHOUT ROWID;"
	"CREATE INDEX chunk_unused ON chunk(refs) WHERE refs = 0;"
	"CREATE INDEX chunk_base ON chunk(uid, base) WHERE base IS NOT NULL;"
	"CREATE INDEX chunk_damaged ON chunk(pack, uid) WHERE damaged;"
	"CREATE TRIGGER chunk_removed AFTER DELETE ON chunk BEGIN"
	"  UPDATE pack SET live_bytes = live_bytes - old.footprint WHERE number = old.pack; END;"
	"CREATE TRIGGER chunk_moved AFTER UPDATE OF pack ON chunk BEGIN"
	"  UPDATE pack SET live_bytes = live_bytes - old.footprint WHERE number = old.pack;"
	"  UPDATE pack SET live_bytes = live_bytes + new.footprint WHERE number = new.pack;"
	"  UPDATE run_size SET bytes = bytes + new.footprint - old.footprint"
	"    WHERE run IN (SELECT run FROM share WHERE chunk = new.row); END;"

	/* How many of a chunk's references each run holds; and the bytes of a run's manifests and
	 * of the chunks that it has a share in. These outlast the run's own row for a moment. */
	"CREATE TABLE share(chunk INTEGER, run INTEGER, refs, PRIMARY KEY(chunk, run))"
	"  WITHOUT ROWID;"
	"CREATE TABLE run_size(run INTEGER PRIMARY KEY, bytes);"

	/* `held` and `wanted` are those of struct headroom. No file has them. */
	"CREATE TABLE owner(uid INTEGER PRIMARY KEY, stored_bytes, held, wanted);"
	"CREATE VIEW growth(uid, bytes) AS SELECT 0, 0;"
	"CREATE TRIGGER grown INSTEAD OF INSERT ON growth BEGIN"
	"  INSERT INTO owner VALUES (new.uid, new.bytes, 0, 0)"
	"    ON CONFLICT(uid) DO UPDATE SET stored_bytes = stored_bytes + new.bytes,"
	"      held = min(wanted, held - new.bytes); END;"
	"CREATE VIEW run_growth(run, bytes) AS SELECT 0, 0;"
	"CREATE TRIGGER run_grown INSTEAD OF INSERT ON run_growth BEGIN"
	"  INSERT INTO run_size VALUES (new.run, new.bytes)"
	"    ON CONFLICT(run) DO UPDATE SET bytes = bytes + new.bytes;"
	"  DELETE FROM run_size WHERE run = new.run AND bytes = 0; END;"
	"CREATE TRIGGER pack_added AFTER INSERT ON pack BEGIN"
	"  INSERT INTO growth VALUES (new.uid, new.file_bytes); END;"
	"CREATE TRIGGER pack_removed AFTER DELETE ON pack BEGIN"
	"  INSERT INTO growth VALUES (old.uid, -old.file_bytes); END;"
	"CREATE TRIGGER manifest_sized AFTER UPDATE OF file_bytes ON manifest BEGIN"
	"  INSERT INTO growth VALUES (new.uid, new.file_bytes - old.file_bytes);"
	"  INSERT INTO run_growth VALUES (new.run, new.file_bytes - old.file_bytes); END;"
	"CREATE TRIGGER manifest_removed AFTER DELETE ON manifest BEGIN"
	"  INSERT INTO growth VALUES (old.uid, -old.file_bytes);"
	"  INSERT INTO run_growth VALUES (old.run, -old.file_bytes); END;";
