import os

import pytest

from tests.support.models import save_tiny_model

# Triton reads this when it is first imported, which transformers may cause.
os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
