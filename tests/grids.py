"""Grids of cases that share a launch, of which `make test` runs a few."""

import pytest


def grid(cases, quick):
    """Parameters for `parametrize`. Those that are not in `quick` are slow."""
    cases, quick = list(cases), list(quick)
    assert [case for case in quick if case not in cases] == []
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=[] if case in quick else pytest.mark.slow,
        )
        for case in cases
    ]


def chosen(request, *names):
    """The values of these parameters in the module's selected tests: all that a fixture must run.

    For several names, each value is a tuple.
    """
    found = []
    for item in request.session.items:
        if item.path == request.path and hasattr(item, "callspec"):
            params = item.callspec.params
            if all(name in params for name in names):
                values = tuple(params[name] for name in names)
                found.append(values if len(names) > 1 else values[0])
    return list(dict.fromkeys(found))
