from tests.integration.operator.frontend.conftest import client, worker  # noqa: F401 (fixtures)
