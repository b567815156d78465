"""Programs and files from release 0.1 keep working.

That release wrote everything in data/release_0_1, on the simulator. Never edit those files.
"""

import dataclasses
import inspect
import json
import pickle
import re

import pytest

import cudadbg
from support import ROOT, children, jobs

RELEASE = ROOT / "tests" / "data" / "release_0_1"
CONTENTS = json.loads((RELEASE / "contents.json").read_text())
API = json.loads((RELEASE / "api.json").read_text())

ADDED_SINCE = {"DeviceHealth", "GpuUnavailable", "Origin"}
RUN_SWITCHES = [f"--{no}{on}" for on in ("checks", "defer", "record", "sync") for no in ("", "no-")]
FLAGS = {
    "health": ["--json", "--timeout"],
    "explain": ["--json"],
    "report": ["--all"],
    "run": [*RUN_SWITCHES, "--report-dir", "--no-reports", "-m"],
}


def stored(name):
    return pickle.loads((RELEASE / f"{name}.pickle").read_bytes())


def facts_of(item):
    if hasattr(item, "to_dict"):
        return item.to_dict()
    return dataclasses.asdict(item) if dataclasses.is_dataclass(item) else {}


def narrowed(facts, released):
    """`facts` without the fields that have been added since."""
    if isinstance(released, dict):
        return {name: narrowed(facts[name], value) for name, value in released.items()}
    if isinstance(released, list):
        return [narrowed(*pair) for pair in zip(facts, released, strict=True)]
    return facts


@pytest.mark.parametrize("name", CONTENTS)
def test_a_pickle_opens_whole_and_can_be_stored_again(name):
    released = CONTENTS[name]
    for item in (stored(name), pickle.loads(pickle.dumps(stored(name)))):
        assert type(item) is getattr(cudadbg, name.partition("-")[0])
        assert str(item) == released["text"]
        facts = json.loads(json.dumps(facts_of(item)))
        assert narrowed(facts, released["facts"]) == released["facts"]
        assert not hasattr(item, "_repr_html_") or item._repr_html_().startswith("<div")


@pytest.mark.parametrize("name", API["classes"])
def test_a_class_keeps_its_bases_and_attributes(name):
    item, released = stored(name), API["classes"][name]
    assert set(released["bases"]) <= {base.__name__ for base in type(item).__mro__}
    assert set(released["attributes"]) <= set(dir(item))


@pytest.mark.parametrize("name", ["Error", "CheckError", "DeviceFault", "GpuUnavailable"])
def test_an_error_can_be_built_from_its_message_and_attributes(name):
    error = stored(name)
    names = CONTENTS[name]["facts"].keys() - {"type", "message"}
    rebuilt = type(error)(message=str(error), **{name: getattr(error, name) for name in names})
    assert rebuilt.to_dict() == error.to_dict()


@pytest.mark.parametrize("name", API["functions"])
def test_a_signature_has_only_gained_optional_parameters(name):
    function = getattr(cudadbg, name)
    now = [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]
    released = API["functions"][name]
    assert now[: len(released)] == released
    assert all(default is not None for _, _, default in now[len(released) :])


def test_only_the_agreed_names_are_exported():
    unlisted = {"load_ipython_extension", "unload_ipython_extension"}
    unnamed = {"DeviceHealth", "GpuUnavailable", "Origin"}
    released = {*API["functions"], *API["classes"]} - unlisted - unnamed
    assert set(cudadbg.__all__) == released | ADDED_SINCE
    assert {name for name in dir(cudadbg) if name[0] != "_"} == {*cudadbg.__all__, *unlisted}


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command):
    done = jobs.command(command, "--help")
    assert done.returncode == 0
    assert set(FLAGS[command]) <= set(re.findall(r"(?<!\S)--?[a-z][a-z-]*", done.stdout))


def test_an_installed_script_still_finds_its_entry_point():
    script = "import sys; from cudadbg._cli import main; sys.exit(main())"
    done = children.python("-c", script, "explain", input="CUDA error: out of memory")
    assert (done.returncode, done.stdout.partition(":")[0]) == (0, "out_of_memory")
