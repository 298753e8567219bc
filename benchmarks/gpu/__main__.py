import sys

from benchmarks.gpu.report import main

sys.exit(main())
