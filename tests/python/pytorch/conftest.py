"""Every test here runs on the CPU in fp32, and on a GPU in bf16."""

import pytest
import torch

pytest.register_assert_rewrite("oracle", "small_models")

from ranks import Ranks  # noqa: E402


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    return request.param


@pytest.fixture(scope="package")
def ranks(device, tmp_path_factory):
    with Ranks(3, device, tmp_path_factory.mktemp("ranks")) as three:
        yield three


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
