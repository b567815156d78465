"""`python -m benchmarks`. Each file here whose name has no leading underscore is a topic.

A topic runs in a process of its own. It defines measure(), which yields `_harness.Figure`s, and
NEEDS, a string literal that says where it can run:

    "host"       anywhere
    "gpu"        on a real GPU if there is one, else on the simulator without arithmetic
    "real gpu"   nowhere else would its figures mean anything
    "simulator"  it reads the simulator's counters
"""
