"""Kills, signals and failures, in real processes."""

from support import ROOT, assert_each_example_once_per_epoch, assert_same_curve, finish, start, write_config

import llmfoundry


def test_a_killed_run_resumes_to_the_unbroken_curve(config, tmp_path):
    config = {**config, "save_interval": "2ba", "autoresume": True}
    file = write_config(tmp_path / "run.yaml", config)
    assert finish(start(ROOT / "tests/faulty.py", "kill", 0, 6, file)).returncode == -9
    unbroken = llmfoundry.train({**config, "save_folder": str(tmp_path / "unbroken")}).folder
    assert_same_curve(llmfoundry.train(config).folder, unbroken)
    assert_each_example_once_per_epoch(tmp_path / "run", examples=11, steps_per_epoch=3, epochs=2)
