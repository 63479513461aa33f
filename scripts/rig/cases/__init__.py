"""The cases of scripts/reach, a module for each group."""

from . import cached, catalog, cold, endpoint, epochs, faults, large, operations

GROUPS = {
    module.__name__.rpartition(".")[2]: module.CASES
    for module in (endpoint, cold, epochs, cached, large, catalog, faults, operations)
}
