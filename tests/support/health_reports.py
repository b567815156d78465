"""Health reports for tests, checked in every form."""

import json
import pickle
from xml.etree import ElementTree

import torch

from cudadbg import health

PATIENT = 60


def report():
    """Whatever the status, every form of the report must work."""
    result = health(timeout=PATIENT)
    assert json.loads(json.dumps(result.to_dict()))["status"] == result.status
    assert pickle.loads(pickle.dumps(result)) == result
    card = "".join(ElementTree.fromstring(result._repr_html_()).itertext())
    assert str(result).startswith(f"{result.status}: ") and card.startswith(result.status)
    for line in result.advice.splitlines():
        assert line in str(result) and line.replace("`", "") in card
    assert result.ok or result.advice
    return result


def use_gpu(device=0):
    assert torch.ones(1, device=f"cuda:{device}").item() == 1
