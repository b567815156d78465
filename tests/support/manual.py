"""The names that the manual's shorter examples take for granted."""

import torch
import torch.nn.functional as F

import cudadbg

from . import SIMULATED


def names():
    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 10)

    x, y, model = torch.ones(2, 4, device="cuda"), torch.tensor([1, 2], device="cuda"), Net().cuda()
    features = torch.ones(4)
    found = {
        "__name__": "__main__",
        "F": F,
        "torch": torch,
        "cudadbg": cudadbg,
        "scan_targets": cudadbg.scan_targets,
        "Net": Net,
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "x": x,
        "batch": {"x": features},
        "outputs": [x],
        "logits": x,
        "loader": [(x, y), (x, y + 9), (x, y)],
        "n_classes": 10,
        "dataset": [(features, 3), (features, 10)],
        "triples": [(features, features, 3)],
        "rows": [{"fine_label": 3}],
        "one_hot_pairs": [(features, torch.eye(10)[3])],
        "text": "RuntimeError: CUDA error: device-side assert triggered",
    }
    if SIMULATED:
        import cudasim

        found["cudasim"] = cudasim
    return found
