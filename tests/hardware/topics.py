"""The stages that run benchmarks."""

from typing import NamedTuple

from benchmarks import _runner

from . import budget, processes

# watch() itself first, then the recorder alone.
_ON_MODELS = ("guards_model", "recorder_models")
# Each with its least seconds. The second compiles a model twice.
_ON_COMPILED_CODE = {"graph_replay": 25, "compiled_step": 100}


class Topic(NamedTuple):
    name: str
    least: float  # see budget.py
    share: float = 1


def on_models():
    return [Topic(name, least=55) for name in _ON_MODELS]


def on_compiled_code():
    return [Topic(name, least) for name, least in _ON_COMPILED_CODE.items()]


def others():
    """GPU topics first. One that reads the simulator's counters would say nothing of hardware."""
    done = (*_ON_MODELS, *_ON_COMPILED_CODE)
    needs = {name: need for name, need in _runner.topics().items() if name not in done}
    order = ("real gpu", "gpu", "host")
    return [Topic(name, least=25) for need in order for name in needs if needs[name] == need]


def stage(choose, options, deadline):
    done = []
    for topic, cap in budget.share_out(choose(), deadline):
        result, arguments = _runner.plan(topic.name)
        done.append(result)
        if arguments:
            child = processes.Child(*arguments, processes.RECORDS)
            for _ in processes.follow([child], cap):
                result.update(status=child.status, figures=child.records, log=child.log)
                yield {"topics": done}
    yield {"topics": done, "status": processes.verdict(each["status"] for each in done)}
