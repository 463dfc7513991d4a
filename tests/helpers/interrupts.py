"""Raise an error at a chosen line of kvfold."""

import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch

import kvfold
from kvfold.compat.torch import TorchDispatchMode

WATCHED = str(Path(kvfold.__file__).parent)


def interrupting(action, at=None, error=KeyboardInterrupt):
    """Run `action`, and raise before the `at`-th line of ours. Returns, for each line, the times that it ran."""
    times, count = defaultdict(list), 0

    def on_line(frame, event, argument):
        nonlocal count
        if event == "line":
            if count == at:
                raise error
            times[frame.f_code.co_filename, frame.f_lineno].append(count)
            count += 1
        return on_line

    # An interrupt may land between a `with` block and its exit, and so leave an autograd mode on.
    with torch.inference_mode(False), torch.no_grad(), suppress(error):
        previous = sys.gettrace()
        sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(WATCHED) else None)
        try:
            action()
        finally:
            sys.settrace(previous)
    return times


class RunningOut(TorchDispatchMode):
    """Counts the operations that allocate, and fails the one `at`."""

    def __init__(self, at=None):
        super().__init__()
        self.at, self.count = at, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(x.alias_info is None and "Tensor" in str(x.type) for x in op._schema.returns):
            self.count += 1
            if self.count == self.at:
                raise torch.OutOfMemoryError
        return op(*args, **kwargs or {})
