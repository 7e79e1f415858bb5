"""Chooses the cases of costly tests that `make test` runs. `make test-slow` runs the others."""

from collections import Counter, defaultdict

import pytest

# Here every value of every parameter is in a chosen case. So each instruction set, cache type,
# shape and family still runs, though not with each of the others.
CROSS_PRODUCTS = (
    "tests/backends/test_attention.py",
    "tests/backends/test_layers.py",
    "tests/backends/test_non_finite_cache.py",
    "tests/backends/test_quantized_layers.py",
    "tests/frontend/test_call_grammars.py",
    "tests/gpu/test_start_up.py",
    "tests/models/test_families.py",
    "tests/quantization/test_families.py",
    "tests/quantization/test_on_load.py",
    "tests/worker/test_logprobs_modes.py",
)
# Here each case is seconds of random runs, and only a test's last case is chosen.
RANDOM_RUNS = (
    "tests/core/test_properties.py",
    "tests/frontend/test_parser.py::test_any_text_parses",
)


def mark_slow_cases(items):
    for cases in _cases_by_test(items, CROSS_PRODUCTS):
        for case in _spare_cases(cases):
            case.add_marker(pytest.mark.slow)
    for *others, _last in _cases_by_test(items, RANDOM_RUNS):
        for case in others:
            case.add_marker(pytest.mark.slow)


def _cases_by_test(items, prefixes):
    cases = defaultdict(list)
    for item in items:
        if item.nodeid.startswith(prefixes) and not item.get_closest_marker("slow"):
            cases[item.function].append(item)
    return cases.values()


def _spare_cases(cases):
    """The cases that are left once every value is in a chosen case. The values take turns."""
    uses, left = Counter(), {case: _values(case) for case in cases}
    while wanted := [case for case, values in left.items() if not all(uses[v] for v in values)]:
        chosen = min(wanted, key=lambda case: sorted(uses[value] for value in left[case]))
        uses.update(left.pop(chosen))
    return left


def _values(case):
    """The case's row of each `parametrize` mark, and its value of each parametrized fixture."""
    if not hasattr(case, "callspec"):
        return [None]
    ids = {name: id(value) for name, value in case.callspec.params.items()}
    rows = []
    for mark in case.iter_markers("parametrize"):
        names = mark.args[0]
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        rows.append(tuple((name, ids.pop(name)) for name in names))
    return [*rows, *ids.items()]
