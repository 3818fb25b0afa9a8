"""`python -m tests.history.test_schema` writes sqlite.sql again, after a new migration."""

import contextlib
import tempfile
from pathlib import Path

from resilience.history import database
from resilience.history.migrate import upgrade

SCRIPT = Path(database.__file__).with_name("sqlite.sql")


def migrated(folder):
    file = database.SQLite(Path(folder) / "migrated.db")
    upgrade(file)
    with contextlib.closing(file.open()) as connection:
        made = "SELECT sql FROM sqlite_master WHERE name LIKE 'resilience%' ORDER BY rowid"
        statements = [sql.replace(" \n", "\n").strip() for (sql,) in connection.execute(made)]
        for table in ("resilience_version", "resilience_progress"):
            [(value,)] = connection.execute(f"SELECT * FROM {table}")
            statements.append(f"INSERT INTO {table} VALUES ({value!r})")
    head = "-- What the migrations make. Written by `python -m tests.history.test_schema`.\n"
    return head + "".join(f"{each};\n" for each in statements)


def test_a_new_sqlite_file_gets_just_what_the_migrations_make(tmp_path):
    script = migrated(tmp_path)

    assert SCRIPT.read_text().split() == script.split()
    assert f"resilience_version VALUES ('{database.REVISION}')" in script


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        SCRIPT.write_text(migrated(temporary))
