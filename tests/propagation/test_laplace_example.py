import pytest
from processes import ROOT, python


@pytest.mark.toolchain
def test_the_posterior_improves_the_log_loss_as_sampling_it_does():
    *_, plain, propagated, _, sampled, _ = (
        line.split() for line in python(ROOT / "examples" / "laplace_classifier.py").splitlines()
    )
    assert [plain[0], propagated[0], sampled[0]] == ["plain", "propagated", "sampled"]
    for log_loss in 2, 4:  # on clean and on rotated digits
        assert float(propagated[log_loss]) < float(plain[log_loss])
        assert float(propagated[log_loss]) < 1.2 * float(sampled[log_loss])
