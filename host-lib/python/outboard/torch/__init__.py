"""What PyTorch programs can do beyond `init_process_group("outboard")`: learn of a fault, and go on after it."""

from _outboard_entry import register as _register
from outboard.torch._recovery import fault, shrink, team

_register()

__all__ = ["fault", "shrink", "team"]
