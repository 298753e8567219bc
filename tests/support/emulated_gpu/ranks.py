"""Real ranks with an emulated GPU each."""

import multiprocessing
from unittest import mock

from tests.support import emulated_gpu, pool


class Pool(pool.Pool):
    def _start(self):
        """The server that other ranks fork from has imported torch."""
        emulated_gpu.built()
        with mock.patch.multiple(
            pool, _context=multiprocessing.get_context("spawn"), _serve=emulated_gpu.serve_as_rank
        ):
            super()._start()
