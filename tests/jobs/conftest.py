import pytest

from adk_runctx._calls import retries


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    """Make the waits before retries take milliseconds."""
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0.001)


@pytest.fixture
def endless_waits(monkeypatch):
    """Make the waits before retries so long that only a stop ends them."""
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 3600)
    monkeypatch.setattr(retries, "LONGEST_WAIT_SECONDS", 3600)
