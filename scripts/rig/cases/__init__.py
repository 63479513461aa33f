"""The cases of scripts/reach, a module for each group."""

from . import cached, catalog, cold, endpoint, epochs, faults, large, operations, plans

GROUPS = {
    module.__name__.rpartition(".")[2]: module.CASES
    for module in (endpoint, cold, epochs, plans, cached, large, catalog, faults, operations)
}
