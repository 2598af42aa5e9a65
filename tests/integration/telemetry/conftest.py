from tests.integration.web.conftest import client, server, worker  # noqa: F401 (fixtures)
