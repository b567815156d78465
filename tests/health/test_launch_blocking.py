"""What health() says of CUDA_LAUNCH_BLOCKING."""

import os
import sys

import pytest

from support.health_reports import report, use_gpu

pytestmark = pytest.mark.sanitized


gpu = pytest.mark.gpu
child = pytest.mark.child

BLOCKING = "CUDA_LAUNCH_BLOCKING"


@gpu
@child
def test_launch_blocking_in_effect():
    os.environ[BLOCKING] = "1"
    before = report()
    use_gpu()
    del os.environ[BLOCKING]
    result = report()
    assert before.launch_blocking is None and "set to '1'; not measured" in str(before)
    assert (result.launch_blocking, result.advice) == (True, "")
    assert f"{BLOCKING}: in effect" in str(result)


@gpu
@child
def test_launch_blocking_mistakes():
    os.environ.pop(BLOCKING, None)
    use_gpu()
    assert report().launch_blocking is False and "not exported" in str(report())
    for value, words in [("1", "set too late"), ("true", "only the value 1")]:
        os.environ[BLOCKING] = value
        result = report()
        assert result.ok and result.launch_blocking is False and words in result.advice
    os.environ[BLOCKING] = "0"
    assert report().advice == ""
    setattr(sys.modules["__main__"], BLOCKING, 1)
    assert "as a Python variable" in report().advice


@gpu
@child
def test_launch_blocking_set_in_a_notebooks_shell():
    inputs = pytest.importorskip("IPython.core.inputtransformer2", reason="needs IPython")
    os.environ.pop(BLOCKING, None)
    use_gpu()
    for cell, is_mistake in [
        (f"!export {BLOCKING}=1", True),
        (f"!{BLOCKING}=1", True),
        (f"%%bash\nexport {BLOCKING}=1", True),
        (f"!{BLOCKING}=1 python train.py", False),
        (f"%%bash\nexport {BLOCKING}=1\npython train.py", False),
    ]:
        sys.modules["__main__"]._ih = ["", inputs.TransformerManager().transform_cell(cell)]
        assert ("a shell that then exited" in report().advice) == is_mistake, cell
