"""What a release stored with an activation that had no kernel yet opens and verifies."""

import pytest
import torch
from release4_activations import RELEASE, UNTRAINED, sample

import widegauss as wg

X, Y = sample()


@pytest.fixture(scope="module")
def stored():
    return torch.load(RELEASE / "networks.pickle", weights_only=False)


@pytest.mark.parametrize("name", UNTRAINED)
def test_files_states_and_pickles_verify(name, stored):
    from_state = UNTRAINED[name]()
    from_state.load_state_dict(stored[name]["state"])
    from_file = wg.load(RELEASE / f"{name}.safetensors", into=UNTRAINED[name]())
    certificate = wg.Certificate.load(RELEASE / f"{name}.json")
    for net in from_file, from_state, stored[name]["pickle"]:
        assert wg.verify(certificate, net, X, Y)
        assert net.head.activation.kind is not None
        if net.sampled_body is None:
            torch.testing.assert_close(net(X)[0], stored[name]["M"], rtol=0, atol=1e-4)


def test_a_single_network_verifies():
    single = wg.load(RELEASE / "single.safetensors", into=UNTRAINED["elu"]())
    assert wg.verify(single.certified(), single, X, Y)
