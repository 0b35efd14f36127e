import pytest
from hypothesis import settings

from tests.tiny import tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model():
    """A tiny random Llama: 3 layers, 4 query heads and 2 key-value heads."""
    return tiny_model()
