import sys

from din_parallel.commands.main import main

sys.exit(main())
