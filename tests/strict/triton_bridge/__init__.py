"""Triton kernels on the device. They stay ordinary `JITFunction`s: the interpreter runs them, and they still compile.

This module does not import Triton, which is slow to import and may be absent.
"""

from contextlib import contextmanager

from strict.imports import after_import

ARCHITECTURES = (80, 90)

recorders = []


@contextmanager
def triton_launches():
    """Gives a list, to which each Triton launch of this process is added as a `Launch`."""
    launches = []
    recorders.append(launches)
    try:
        yield launches
    finally:
        recorders[:] = [recorder for recorder in recorders if recorder is not launches]


def compile_launches(launches, architectures=ARCHITECTURES):
    """A `CompileReport` for each distinct binary among the launches, and each architecture."""
    from strict.triton_bridge.compiler import compile_launch

    distinct = {launch.binary: launch for launch in launches}
    return [compile_launch(launch, architecture) for launch in distinct.values() for architecture in architectures]


def compile_report(kernel, *args, **kwargs):
    """The reports for `kernel[grid](*args, **kwargs)`, which is not run."""
    from strict.triton_bridge.launch import bind

    launch, _ = bind(kernel, args, kwargs)
    return compile_launches([launch])


def _run(kernel, *args, grid, warmup, **kwargs):
    from strict.triton_bridge.launch import run

    if not warmup:
        run(kernel, grid, args, kwargs)


def install():
    after_import("triton.runtime.jit", lambda jit: setattr(jit.JITFunction, "run", _run))
