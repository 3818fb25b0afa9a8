"""The first tables. Times are microseconds since the epoch; a missing label is empty text."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, PrimaryKeyConstraint, Text, text

revision = "0001"
down_revision = None


def _columns(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names.split()]


def _index_where(table: str, column: str, condition: str) -> None:
    where = text(f"{column} {condition}")
    op.create_index(
        f"{table}_{column}", table, [column], sqlite_where=where, postgresql_where=where
    )


def upgrade() -> None:
    op.create_table(
        "resilience_calls",
        Column("seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        *_columns(Text, "id namespace status agent version tenant model root_id"),
        *_columns(BigInteger, "started input_tokens output_tokens cached_tokens nanos attos"),
        *_columns(Integer, "streaming marks"),
        *_columns(Double, "duration_ms"),
        Column("first_token_ms", Double),
        Column("seen", Double),
        *_columns(Text, "data"),
        sqlite_autoincrement=True,
    )
    op.create_index("resilience_calls_id", "resilience_calls", ["id"], unique=True)
    # It grows at one end, so it is cheap to keep, and any filter can be judged from it alone.
    filters = "status agent version tenant model streaming nanos duration_ms"
    by_time = f"namespace started seq {filters} input_tokens output_tokens".split()
    op.create_index("resilience_calls_started", "resilience_calls", by_time)
    far = text("nanos >= 100000000 OR duration_ms >= 5000 OR input_tokens + output_tokens >= 10000")
    op.create_index(
        "resilience_calls_outliers",
        "resilience_calls",
        by_time,
        sqlite_where=far,
        postgresql_where=far,
    )

    op.create_table(
        "resilience_events",
        Column("id", Text, primary_key=True),
        *_columns(Text, "namespace status kind name agent version tenant run_id root_id"),
        *_columns(BigInteger, "started"),
        *_columns(Integer, "marks"),
        *_columns(Double, "duration_ms"),
        Column("seen", Double),
        *_columns(Text, "data"),
    )
    op.create_index(
        "resilience_events_started", "resilience_events", ["namespace", "started", "kind"]
    )
    _index_where("resilience_events", "run_id", "!= ''")
    for table in ("resilience_calls", "resilience_events"):
        _index_where(table, "root_id", "!= ''")
        _index_where(table, "seen", "IS NOT NULL")

    op.create_table(
        "resilience_details",
        Column("id", Text, primary_key=True),
        *_columns(Text, "namespace"),
        *_columns(BigInteger, "started"),
        *_columns(Text, "data"),
    )
    op.create_index("resilience_details_started", "resilience_details", ["namespace", "started"])

    op.create_table(
        "resilience_shares",
        *_columns(Text, "id model"),
        *_columns(BigInteger, "attempt input_tokens output_tokens nanos attos"),
        PrimaryKeyConstraint("id", "attempt"),
        sqlite_with_rowid=False,
    )

    key = "namespace grain tenant bucket agent version model status streaming"
    op.create_table(
        "resilience_totals",
        *_columns(Text, "namespace tenant agent version model status"),
        *_columns(Integer, "grain streaming"),
        *_columns(BigInteger, "bucket calls errors timeouts running streamed estimated unpriced"),
        *_columns(BigInteger, "cache_hits fallbacks retried first_tokens"),
        *_columns(BigInteger, "input_tokens output_tokens cached_tokens nanos attos"),
        *_columns(Double, "first_token_ms duration_ms"),
        PrimaryKeyConstraint(*key.split()),
        sqlite_with_rowid=False,
    )
    op.create_table("resilience_progress", *_columns(BigInteger, "seq"))
    op.execute("INSERT INTO resilience_progress VALUES (0)")

    op.create_table(
        "resilience_retention",
        Column("namespace", Text, primary_key=True),
        Column("keep_details_days", Integer),
        Column("keep_days", Integer),
    )
