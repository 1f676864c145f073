"""Runs one test inside the sandbox, under any Python 3: `python3 run.py [FUNCTION] < input`. It sees no answer."""

import json
import os
import runpy
import sys
import threading

# Solutions to contest problems take these for granted.
_GIVEN = "typing collections functools itertools heapq bisect string math".split()  # noqa: SIM905


def main() -> None:
    sys.setrecursionlimit(100_000)
    threading.stack_size(2**24)  # Not the main thread's, which is far larger.
    getattr(sys, "set_int_max_str_digits", int)(0)
    known = {name: __import__(name) for name in (*_GIVEN, "re", "sys")}
    for module in _GIVEN:
        known.update(
            {name: value for name, value in vars(known[module]).items() if name[0] != "_" and name not in known}
        )
    del known["pow"]  # That of math takes no modulus.
    function, sys.argv = sys.argv[1:], ["solution.py"]
    if not function:
        runpy.run_path("solution.py", known, "__main__")
        return
    arguments, results = json.load(sys.stdin), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What it prints is not its answer.
    members = runpy.run_path("solution.py", known)
    is_method = hasattr(members.get("Solution"), function[0])
    call = getattr(members["Solution"](), function[0]) if is_method else members[function[0]]
    with results:
        json.dump(call(*arguments), results)


if __name__ == "__main__":
    main()
