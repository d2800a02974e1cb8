import pytest
from openai import DefaultHttpxClient, OpenAI
from server.launch import serving

KEY = "open-sesame"


@pytest.fixture(scope="session")
def server(tiny_folder):
    """One process for most tests, which also shows that none of their bad input harms it."""
    names = ["--served-model-name", "tiny", "--served-model-name", "org/alias"]
    with serving(tiny_folder, "--max-num-batched-tokens", 64, "--max-num-seqs", 64, *names, key=KEY) as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    direct = DefaultHttpxClient(trust_env=False)
    with OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, http_client=direct) as client:
        yield client
