"""Tell the user why nothing seems to happen."""

import functools

import typer

from ..ops.compiling import StepClock

COMPILING = "Compiling kernels. They are kept for later runs, and this time is left out of the tokens a second."


def announcing_clock() -> StepClock:
    """It says so once, however many kernels compile."""
    return StepClock(functools.cache(lambda: typer.echo(COMPILING, err=True)))
