"""What is particular to each cost. `family_of(cost)` gives a cost's family."""

from . import builtin, function  # noqa: F401, which register their families
from .family import Family as Family
from .family import LikelihoodFamily as LikelihoodFamily
from .family import Target as Target
from .family import as_cost as as_cost
from .family import family_for as family_for
from .family import family_of as family_of
