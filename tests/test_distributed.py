"""Two and three real processes on gloo give one process's results."""

import distributed_worker as worker
import pytest
import torch
from processes import torchrun

import widegauss as wg


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By number of processes: the folder, and the results. Each loads the model of one fewer."""
    folder = tmp_path_factory.mktemp("alone")
    found = {1: (folder, worker.jobs(folder, wg.WideNet, lambda net: net))}
    for size in (2, 3):
        earlier, folder = folder / "sharded", tmp_path_factory.mktemp("together")
        torchrun(size, worker.__file__, folder, earlier)
        found[size] = folder, torch.load(folder / "found")
    return found


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("job", ["sharded", "surrogate", "replicated", "deep"])
def test_training_certifying_and_saving(runs, size, job):
    (alone_folder, alone), (folder, found) = runs[1], runs[size]
    assert found[job]["history"] == [pytest.approx(row, rel=1e-7) for row in alone[job]["history"]]
    net = wg.load(folder / job)
    torch.testing.assert_close(
        list(net.parameters()), list(wg.load(alone_folder / job).parameters())
    )
    for cert, expected in zip(found[job]["certs"], alone[job]["certs"], strict=True):
        for field in ("examples", "draws", "errors", "kl", "empirical_risk", "bound"):
            assert cert[field] == pytest.approx(expected[field], rel=1e-7)
        assert wg.verify(wg.Certificate(**cert), net, worker.X, worker.Y)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("job", ["sharded regression", "replicated regression"])
def test_a_chosen_loss(runs, size, job):
    assert runs[size][1][job] == [pytest.approx(row, rel=1e-7) for row in runs[1][1][job]]


@pytest.mark.parametrize("size", [2, 3])
def test_a_users_loop_counts_the_kl_once_and_shards_draw_the_same(runs, size):
    for name in ("gradient", "samples"):
        torch.testing.assert_close(runs[size][1][name], runs[1][1][name])


@pytest.mark.parametrize("size", [2, 3])
def test_loading_on_another_number_of_processes(runs, size):
    net, found = wg.load(runs[size - 1][0] / "sharded"), runs[size][1]
    assert found["units"] == {2: [18, 19], 3: [12, 12, 13]}[size]
    torch.testing.assert_close(found["loaded"], [*net(worker.X.double()), net.kl()])
    assert all(cert == found["fresh"][0] for cert in found["fresh"])
    assert wg.verify(wg.Certificate(**found["fresh"][0]), net, worker.X, worker.Y)


def test_processes_with_different_data_are_refused(runs):
    assert "different weights, data" in runs[3][1]["different data"]


def test_a_shard_needs_a_live_group_that_holds_its_process(runs):
    assert "not in group" in runs[3][1]["outside"]
    assert "was destroyed" in runs[3][1]["destroyed"]


def test_fit_does_not_send_the_prior_again(runs):
    in_fit, in_a_plain_call = runs[2][1]["sent"]
    assert (in_fit, in_a_plain_call) == (0, 1)
