"""Real packages give the same results as on ONNX Runtime."""

import pytest

import jobs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    jobs.prepare(folder, 1)
    return folder


@pytest.mark.parametrize("name", jobs.PROGRAMS)
def test_a_program_runs_unchanged(name, folder):
    if not jobs.can_run(name):
        pytest.skip("it needs --torch")
    jobs.compare(jobs.run(name, True, folder), jobs.run(name, False, folder))
