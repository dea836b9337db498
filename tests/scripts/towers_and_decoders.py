"""Lets one launch run the cases of both."""

import decoders  # noqa: F401
import towers  # noqa: F401
from harness import main

if __name__ == "__main__":
    main()
