"""Runs torch's own `DistributedTest` on three ranks and two agents."""

import tomllib
import unittest
from pathlib import Path

import pytest
import upstream

from harness import agents

LEFT_OUT = tomllib.loads(Path(__file__).with_name("left_out.toml").read_text())
EXCLUDED = {f"test_{name}" for group in LEFT_OUT.values() for name in group["tests"]}


@pytest.fixture(scope="module")
def agent_variables():
    with agents(2) as variables:
        yield variables


@pytest.fixture
def run(agent_variables, monkeypatch, tmp_path):
    for variable, value in {**agent_variables, "PROOFS": str(tmp_path)}.items():
        monkeypatch.setenv(variable, value)

    def run_one(name):
        ranks = 4 if name.startswith("test_new_subgroups") else 3
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        result = unittest.TestResult()
        unittest.TestSuite([upstream.Suite(name)]).run(result)
        if result.skipped:
            pytest.skip(f"{name}: {result.skipped[0][1]}")
        problems = "".join(text for _, text in result.errors + result.failures)
        assert problems or len(list(tmp_path.glob(f"{name}.*"))) == ranks, "not every rank ran the test"
        return problems

    return run_one


@pytest.mark.parametrize("name", [name for name in upstream.NAMES if name not in EXCLUDED])
def test_passes(run, name):
    if problems := run(name):
        pytest.fail(problems, pytrace=False)


def test_the_harness_notices_a_backend_that_gives_wrong_sums(run, monkeypatch):
    monkeypatch.setenv("SABOTAGE", "1")
    assert "AssertionError" in run("test_reduce_sum")
