"""One set of checks for three devices: `python -m pytest tests/cuda --device cuda|simulated|cpu`.

`cpu` rehearses the checks' own code where there is no card. Modules that import torch are imported late, because
pytest reads this file before the device is chosen.
"""

import pytest
import simulated_cuda


def pytest_runtest_setup(item):
    device = item.config.getoption("device")
    if not device:
        pytest.exit("The checks in tests/cuda need --device cuda, simulated or cpu.", pytest.ExitCode.USAGE_ERROR)
    if device == "simulated" and (obstacle := simulated_cuda.obstacle()):
        pytest.skip(obstacle)
    if device != "cuda" and item.get_closest_marker("real_gpu"):
        pytest.skip("It needs CUDA's own kernels.")
    if device != "simulated" and item.get_closest_marker("simulated"):
        pytest.skip("It needs the simulated device.")
    if device == "cpu" and "card" in item.fixturenames:
        pytest.skip("It needs a card, real or simulated.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    from hub_watch import refusing_the_hub

    with refusing_the_hub():
        return (yield)


@pytest.fixture
def card():
    from cards import Card

    card = Card()
    card.clear()
    return card


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """It replaces the other tests' model, in `base_config` and `config` too."""
    from cuda_support import make_causal_model

    return make_causal_model(tmp_path_factory.mktemp("llama"))
