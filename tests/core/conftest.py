import pytest


@pytest.fixture
def anyio_backend():
    """The ledger never waits. Tests that depend on the backend are marked `both_backends`."""
    return "asyncio"
