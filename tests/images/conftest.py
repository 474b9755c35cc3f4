import functools

import pytest

from tests.images.models import save_model


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda model_type: save_model(tmp_path_factory.mktemp(model_type), model_type))
