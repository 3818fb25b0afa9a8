"""Brings a database's tables up to date with Alembic."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import NullPool, create_engine

from resilience.history.database import LOCK_KEY, LOCK_SECONDS, Database, SQLite


def upgrade(database: Database) -> None:
    """In one transaction and under a lock, since many workers may start at once."""
    config = Config()
    scripts = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", scripts.replace("%", "%%"))
    engine = create_engine(f"{database.dialect}://", creator=database.open, poolclass=NullPool)
    with engine.begin() as connection:
        if isinstance(database, SQLite):
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.exec_driver_sql(f"BEGIN; SET LOCAL lock_timeout = '{LOCK_SECONDS}s'")
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({LOCK_KEY})")
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
