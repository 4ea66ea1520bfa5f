"""The watch's SQLite file: its rounds, results, measurements and alerts, and what it must know after a restart."""

import fcntl
import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from gpufleet.agent.core.common import HostError
from gpufleet.errors import UsageError
from gpufleet.watch.alerts import Alert
from gpufleet.watch.rounds import Key, Memory, Result, Round

FORMAT = 1
SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE rounds (id INTEGER PRIMARY KEY, time REAL, ok INTEGER, tally TEXT);
CREATE TABLE results (
    host TEXT, "check" TEXT, service TEXT, gpus TEXT, status TEXT, message TEXT, fix TEXT, since REAL, until REAL
);
CREATE UNIQUE INDEX current ON results (host, "check", service, gpus) WHERE until IS NULL;
CREATE TABLE series (
    id INTEGER PRIMARY KEY, host TEXT, "check" TEXT, name TEXT, unit TEXT, labels TEXT,
    UNIQUE (host, "check", name, unit, labels)
);
CREATE TABLE samples (round INTEGER, series INTEGER, value REAL, PRIMARY KEY (round, series)) WITHOUT ROWID;
CREATE VIEW measurements AS SELECT time, host, "check", name, unit, labels, value
    FROM samples JOIN rounds ON rounds.id = round JOIN series ON series.id = series;
CREATE TABLE alerts (id INTEGER PRIMARY KEY, time REAL, body TEXT, waiting INTEGER);
CREATE INDEX waiting ON alerts (id) WHERE waiting;
CREATE TABLE memory (id INTEGER PRIMARY KEY, json TEXT);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
RESULT = ("host", "check", "service", "gpus", "status", "message", "fix", "since")
SERIES = 'host, "check", name, unit, labels'
LOCKED_SECONDS = 30


class Store:
    def __init__(self, connection: sqlite3.Connection, max_bytes: int) -> None:
        self._sql, self._max_bytes = connection, max_bytes
        rows = connection.execute("SELECT * FROM results WHERE until IS NULL")
        current = (Result.model_validate(dict(zip(RESULT, row, strict=False))) for row in rows)
        self.results: dict[Key, Result] = {one.key: one for one in current}
        """Those that hold now."""
        saved = connection.execute("SELECT json FROM memory").fetchone()
        self.memory = Memory.model_validate_json(saved[0]) if saved else Memory()

    def save(
        self, now: float, alerts: list[Alert], results: Mapping[Key, Result] | None = None, found: Round | None = None
    ) -> None:
        """In one transaction with `memory`, so that a fault is never known and not yet told, nor told twice."""
        results = dict(self.results if results is None else results)
        with self._sql as sql:
            ended = [(now, *key) for key, one in self.results.items() if results.get(key) is not one]
            where = 'host = ? AND "check" = ? AND service = ? AND gpus = ? AND until IS NULL'
            sql.executemany(f"UPDATE results SET until = ? WHERE {where}", ended)
            begun = [
                [getattr(one, name) for name in RESULT]
                for key, one in results.items()
                if self.results.get(key) is not one
            ]
            sql.executemany("INSERT INTO results VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL)", begun)
            posts = [(now, json.dumps(one), self.memory.has_webhook) for one in alerts]
            sql.executemany("INSERT INTO alerts VALUES (NULL, ?, ?, ?)", posts)
            sql.execute("REPLACE INTO memory VALUES (1, ?)", [self.memory.model_dump_json()])
            if found:
                self._add_round(now, found)
        self.results = results
        self._trim()

    def _add_round(self, now: float, found: Round) -> None:
        number = self._sql.execute("INSERT INTO rounds VALUES (NULL, ?, ?, ?)", (now, found.ok, found.tally)).lastrowid
        samples = [(value, *names, json.dumps(labels, sort_keys=True)) for *names, labels, value in found.measurements]
        self._sql.executemany(
            f"INSERT OR IGNORE INTO series ({SERIES}) VALUES (?, ?, ?, ?, ?)", [one[1:] for one in samples]
        )
        self._sql.executemany(
            f"INSERT OR IGNORE INTO samples SELECT ?, id, ? FROM series WHERE ({SERIES}) = (?, ?, ?, ?, ?)",
            [(number, *one) for one in samples],
        )

    def _size(self) -> int:
        return int(
            self._sql.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]
        )

    def _trim(self) -> None:
        """The oldest tenth goes, but never a result that holds or an alert that waits."""
        while self._size() > self._max_bytes:
            first, last = self._sql.execute("SELECT min(id), max(id) FROM rounds").fetchone()
            if first == last:
                return
            kept = first + max(1, (last - first) // 10)
            (since,) = self._sql.execute("SELECT time FROM rounds WHERE id = ?", [kept]).fetchone()
            with self._sql as sql:
                sql.execute("DELETE FROM rounds WHERE id < ?", [kept])
                sql.execute("DELETE FROM samples WHERE round < ?", [kept])
                sql.execute("DELETE FROM series WHERE id NOT IN (SELECT series FROM samples)")
                sql.execute("DELETE FROM results WHERE until < ?", [since])
                sql.execute("DELETE FROM alerts WHERE time < ? AND NOT waiting", [since])

    def next_waiting(self, after: int) -> tuple[int, str] | None:
        query = "SELECT id, body FROM alerts WHERE waiting AND id > ? ORDER BY id LIMIT 1"
        found: tuple[int, str] | None = self._sql.execute(query, [after]).fetchone()
        return found

    def count_waiting(self) -> int:
        return int(self._sql.execute("SELECT count(*) FROM alerts WHERE waiting").fetchone()[0])

    def mark_sent(self, number: int) -> None:
        with self._sql as sql:
            sql.execute("UPDATE alerts SET waiting = 0 WHERE id = ?", [number])


def _prepare(connection: sqlite3.Connection, path: Path) -> None:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > FORMAT:
        raise UsageError(f"{path} has format {version}, from a newer gpufleet\n  fix: Upgrade gpufleet.")
    if not version and connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise UsageError(f"{path} is another program's database\n  fix: Choose another --database.")
    if not version:
        connection.executescript(SCHEMA)


@contextmanager
def open_store(path: Path, max_bytes: int) -> Iterator[Store]:
    """One watch at a time has it, or both would post each fault."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}\n  fix: Choose another --database.") from None
    # A file of its own: on NFS, an flock of the database would clash with SQLite's locks.
    os.close(descriptor)
    with open(f"{path}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"another watch is using {path}\n  fix: Stop that, or choose another --database."
            ) from None
        try:
            with closing(sqlite3.connect(path, LOCKED_SECONDS, check_same_thread=False)) as connection:
                _prepare(connection, path)
                yield Store(connection, max_bytes)
        except sqlite3.OperationalError as error:
            raise HostError(f"cannot use {path}: {error}", "Free some disk, or close what holds the file.") from None
        except sqlite3.DatabaseError as error:
            fix = "Move it away. The watch then posts the present faults once more."
            raise UsageError(f"{path} is damaged: {error}\n  fix: {fix}") from None
