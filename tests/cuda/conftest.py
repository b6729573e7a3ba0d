import pytest

import no_gpu


@pytest.fixture
def driver():
    return no_gpu.driver()


@pytest.fixture
def cupy(stand_in):
    import cupy

    return cupy
