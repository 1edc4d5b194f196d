"""What holds an argument's numbers, and what it carries beside them.

Each kind is a `Container` in a file of its own: it gives its values and its labels, and puts the
labels back on a result. `matching.py` alone compares two sets of labels. A kind's `Keys` turn `by`
into codes. A library is imported only once one of its objects is passed.
"""

from fastnorm._containers.base import Container, Groups, Sample, is_dataset
from fastnorm._containers.kinds import opened

__all__ = ["Container", "Groups", "Sample", "is_dataset", "opened"]
