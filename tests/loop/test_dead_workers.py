import multiprocessing
import signal

import pytest
from kit import adam, assert_same_bits, at_step, classify, loader, network, quiet


def test_a_fit_goes_on_after_a_ctrl_c_that_has_killed_the_workers():
    def interrupt():  # as it does to spawned workers
        signal.raise_signal(signal.SIGINT)
        for worker in multiprocessing.active_children():
            worker.kill()
            worker.join()

    unbroken = quiet(classify, adam, network())
    unbroken.fit(loader(40, num_workers=1))
    trainer, data = quiet(classify, adam, network()), loader(40, num_workers=1)
    at_step(trainer, 2, interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(data)
    assert trainer.fit(data).status == "finished"
    assert_same_bits(trainer.model, unbroken.model)
