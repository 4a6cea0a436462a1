import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest

# Before any client is imported: no test may look outside this machine or use a real key.
for name in [name for name in os.environ if name.startswith(("GOOGLE_", "GEMINI_", "OPENAI_"))]:
    del os.environ[name]
os.environ.update(
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    NO_GCE_CHECK="true",
    GOOGLE_API_KEY="dummy",
    OPENAI_API_KEY="dummy",
    GOOGLE_GEMINI_BASE_URL="http://127.0.0.1:1",
    OPENAI_API_BASE="http://127.0.0.1:1",
    NO_PROXY="127.0.0.1",
)
pytest.register_assert_rewrite("support")

# The sweeps sync thousands of small files, which costs nothing in memory. TMPDIR overrides this.
MEMORY = "/dev/shm"
if (
    "TMPDIR" not in os.environ
    and os.access(MEMORY, os.W_OK)
    and shutil.disk_usage(MEMORY).free > 2**31
):
    tempfile.tempdir = MEMORY

# By default the collector walks all that ADK, pandas and litellm import, time and again.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(params=["simple", "gepa-prompt", "gepa-root"])
def kind(request):
    """Each of the three optimizers."""
    return request.param


@pytest.fixture(params=["gepa-prompt", "gepa-root"])
def gepa_kind(request):
    return request.param


@pytest.fixture(scope="session")
def one_certificate(tmp_path_factory):
    """Each new client parses every trusted certificate, several times. No test uses TLS."""
    import certifi

    first, end, _ = Path(certifi.where()).read_bytes().partition(b"-----END CERTIFICATE-----")
    path = tmp_path_factory.mktemp("tls") / "trusted.pem"
    path.write_bytes(first + end)
    return path


@pytest.fixture
def provider(monkeypatch, one_certificate):
    """A loopback server that ADK's real Gemini and LiteLlm clients talk to."""
    from support.provider import Provider

    monkeypatch.setenv("SSL_CERT_FILE", str(one_certificate))
    with Provider() as server:
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_BASE", server.url)
        yield server


@pytest.fixture(scope="session")
def warm():
    """Starts real processes that are spared the import of ADK."""
    from support.warm import WarmParent

    with WarmParent() as parent:
        yield parent


@pytest.fixture
def redis_server():
    from support.redis_server import RedisServer

    with RedisServer() as server:
        yield server


@pytest.fixture
async def redis_client(redis_server):
    async with redis_server.client() as client:
        yield client
