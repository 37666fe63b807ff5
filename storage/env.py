"""Alembic's entry point. speedtune hands it an open connection, so there is no alembic.ini."""

from alembic import context

from speedtune.store.tables import VERSION_TABLE, metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table=VERSION_TABLE,
    render_as_batch=True,
    # Optuna's tables share the file, and autogenerate would drop them.
    include_name=lambda name, kind, parents: kind != "table" or name in metadata.tables,
)
with context.begin_transaction():
    context.run_migrations()
