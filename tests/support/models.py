"""Pretrained models, from the cache or else from the hub."""

import pytest


def distilgpt2():
    loader = pytest.importorskip("transformers").AutoModelForCausalLM
    name = "distilbert/distilgpt2"
    try:
        return loader.from_pretrained(name, local_files_only=True)
    except OSError:
        pass
    try:
        return loader.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} is not in the cache, and could not be downloaded: {error!s:.200}")
