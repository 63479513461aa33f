"""One rank of a job in Horovod's manner: it opens the one file, seeks, and streams its part."""

import hashlib
import os
import sys

from mpi4py import MPI  # type: ignore[import-not-found]

world = MPI.COMM_WORLD
with open(sys.argv[1], "rb") as file:
    share = os.fstat(file.fileno()).st_size // world.size
    file.seek(world.rank * share)
    digest = hashlib.sha256()
    for start in range(0, share, 1 << 16):
        digest.update(file.read(min(1 << 16, share - start)))
digests = world.gather(digest.hexdigest())
if world.rank == 0:
    print(*digests)
