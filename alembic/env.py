"""Runs migrations on the connection that `tuner.db.connection` hands over, inside its transaction."""

from alembic import context

from tuner.db.models import metadata
from tuner.db.schemas import VERSION_TABLE

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table=VERSION_TABLE,
    render_as_batch=True,
    transactional_ddl=True,
)
context.run_migrations()
