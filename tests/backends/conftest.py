import pytest

from layerprof.spec.variants import set_backend, user_backends


@pytest.fixture(autouse=True)
def _forget_registered_backends():
    yield
    for operation, name in user_backends():
        set_backend(name, operation, None)
