from tests.cli.conftest import workspace  # noqa: F401
