"""Runs cases eagerly and through a route, and says how each was served and whether it differs."""

import contextlib
import dataclasses
import functools
import warnings
from collections import Counter
from unittest import mock

import torch

import fastexec
from fastexec.entry.split import Splits
from fastexec.graph.calls import facts_of
from fastexec.thunder.regions import Region
from tests.sweeps.observations import difference, fresh_function, observe, one_line, slack_for

VERDICTS = {
    "native": "programs ran all that is not a view",
    "lean": "right, but some operations ran one by one",
    "host": "right, with a host call",
    "fallback": "right, by the original function",
    "raises": "eager's error, and eager's state after it",
    "regrouped": "the very bits of each result's gradient, which are added up in another order",
    "dynamo": "differs from eager just as with backend='eager'",
    "DIFFERS": "a fault",
}


def through(backend, **options):
    def route(function):
        torch.compiler.reset()
        return torch.compile(function, backend=backend, options=options or None)

    return route


ROUTES = {
    "executor": functools.partial(fastexec.jit, fastexec_disk_cache=False),
    "compile_executor": functools.partial(fastexec.jit, compile=True, fastexec_disk_cache=False),
    "fastexec": through("fastexec", disk_cache=False),
    "fastexec_compile": through("fastexec_compile", disk_cache=False),
    "torch.compile": functools.partial(fastexec.jit, compile=True, fastexec_native=False),
}
EXECUTORS, BACKENDS = ["executor", "compile_executor"], ["fastexec", "fastexec_compile"]


@contextlib.contextmanager
def regions_made():
    regions, make = [], Region.__init__

    def noted(region, *args, **kwargs):
        make(region, *args, **kwargs)
        regions.append(region)

    with mock.patch.object(Region, "__init__", noted):
        yield regions


@contextlib.contextmanager
def exits_made():
    """Collects the cause of each host call."""
    causes, split_at = [], Splits.split_at

    def noted(splits, departure):
        causes.extend([departure.retreat.cause] if departure.retreat else [])
        return split_at(splits, departure)

    with mock.patch.object(Splits, "split_at", noted):
        yield causes


def why_not_native(regions):
    for region in regions:
        if region.failure or region.declined.reasons:
            return region.failure or next(iter(region.declined.reasons))
        facts = [facts_of(bsym) for bsym in region.trace.bound_symbols if hasattr(bsym.sym, "facts")]
        if region.program is not None and not region.program.calls:
            return "its program never ran"
        slow = [each for each in facts if not each.is_view and each.obstacle != "is linked to autograd"]
        if slow and not region.is_compiled:
            return slow[0].obstacle or "no program may run it, as when autograd records each operation"
    return ""


def _eagerly(function):
    return function


def _observe_calls(case, route):
    """The second call is a hit, and a module's sees the state that the first has left."""
    function = fresh_function(case)
    call = route(function)
    calls = [dataclasses.replace(case, args=args) for args in (case.args, *(case.later_args or [case.args]))]
    return [observe(each, call, function) for each in calls]


def _first_difference(got, want, slack):
    found = (difference(*pair, slack) for pair in zip(got, want, strict=True))
    return next((f"call {at}: {each}" for at, each in enumerate(found, start=1) if each), None)


def _kind_of_difference(case, name, got, want, slack):
    if name in BACKENDS and not _first_difference(got, _observe_calls(case, through("eager")), slack):
        return "dynamo"
    if slack is None and case.differentiates and not _first_difference(got, want, slack_for(case, exact=False)):
        apart = dataclasses.replace(case, one_by_one=True)
        if not _first_difference(_observe_calls(apart, ROUTES[name]), _observe_calls(apart, _eagerly), slack):
            return "regrouped"
    return "DIFFERS"


def judge(case, route_names):
    """Yields a route's name, its verdict and the reason."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        want = _observe_calls(case, _eagerly)
        for name in route_names:
            caught.clear()
            slack = slack_for(case, exact="compile" not in name)
            with regions_made() as regions, exits_made() as causes:
                got = _observe_calls(case, ROUTES[name])
            fallbacks = [each.message for each in caught if each.category is fastexec.FallbackWarning]
            if found := _first_difference(got, want, slack):
                yield name, _kind_of_difference(case, name, got, want, slack), found
            elif any(each["error"] for each in want):
                yield name, "raises", ""
            elif fallbacks:
                yield name, "fallback", one_line(fallbacks[0])
            elif causes:
                yield name, "host", one_line(causes[0])
            elif name in BACKENDS and not regions:
                yield name, "fallback", "no graph with an operation was recorded"
            else:
                reason = why_not_native(regions)
                yield name, "lean" if reason else "native", reason


def sweep(cases, route_names, report=lambda case, route, verdict, reason: None):
    """Returns the verdicts' counts for each route, and a line for each fault."""
    counts, faults = {name: Counter() for name in route_names}, []
    for case in cases:
        for name, verdict, reason in judge(case, route_names):
            counts[name][verdict] += 1
            faults += [f"{case.name}, on {name}: {reason}"] * (verdict == "DIFFERS")
            report(case, name, verdict, reason)
    return counts, faults
