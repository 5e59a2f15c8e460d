"""Marks for the tests of kernels that only a Hopper GPU chooses."""

import functools

import pytest

from tests import machine

ON_HOPPER = [pytest.mark.gpu("hopper"), pytest.mark.interpreted]


def quick_to_interpret(table, *quick):
    return [name if name in quick or not machine.INTERPRETING else machine.thorough(name) for name in table]


def on_hopper(test):
    return functools.reduce(lambda test, mark: mark(test), ON_HOPPER, test)
