"""`python -m anchorlens`, which is also how `torchrun` and `accelerate launch` start it."""

import sys

from anchorlens.cli import main

sys.exit(main())
