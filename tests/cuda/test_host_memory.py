"""What is offloaded from the device must fit on the host."""

from types import SimpleNamespace

import psutil

import llmfoundry


def test_offloading_checks_the_memory_of_the_host(config, card, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10_000))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    assert llmfoundry.validate(config | {"fsdp_config": {}})["status"] == "passed"
    (error,) = llmfoundry.validate(config | {"fsdp_config": {"cpu_offload": True}})["errors"]
    assert "What is offloaded needs" in error["message"]
