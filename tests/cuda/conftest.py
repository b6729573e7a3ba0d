import pytest

import no_gpu


@pytest.fixture
def driver():
    return no_gpu.driver()
