import logging
import threading

import numpy as np
import pytest

from paramtree._models.arguments import Inputs

torch = pytest.importorskip("torch")
observer = pytest.importorskip("paramtree._models.pytorch.observer")
nn = torch.nn


class Products(observer.Observer):
    def __init__(self):
        super().__init__()
        self.found = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten.addmm.default:
            self.found[self.path] = result
        return result


def test_an_observer_sees_each_real_value_with_its_module():
    model = nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.Tanh(), nn.Linear(8, 2)))
    products, inputs = Products(), observer.as_tensors(Inputs([np.ones((3, 4), "float32")], {}))
    result = products.run(model, inputs, None, with_values=True)
    x = torch.ones(3, 4)
    torch.testing.assert_close(products.found, {"0": model[0](x), "1/1": model(x)})
    torch.testing.assert_close(result, model(x))


def test_a_run_on_fake_tensors_silences_the_log_of_no_other_thread():
    logger, records = logging.getLogger("torch._subclasses.fake_tensor"), []
    handler = logging.Handler()
    handler.emit = records.append

    def log(model):
        logger.error("from the run")
        thread = threading.Thread(target=logger.error, args=["from elsewhere"])
        thread.start()
        thread.join()

    logger.addHandler(handler)
    try:
        Products().run(nn.Identity(), Inputs([], {}), log, with_values=False)
        logger.error("afterwards")
    finally:
        logger.removeHandler(handler)
    assert [record.msg for record in records] == ["from elsewhere", "afterwards"]
