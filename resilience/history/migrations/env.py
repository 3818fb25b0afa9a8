"""Run by Alembic, on the connection that `Database` hands it."""

from alembic import context

context.configure(context.config.attributes["connection"], version_table="resilience_version")
context.run_migrations()
