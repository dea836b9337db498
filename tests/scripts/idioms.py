"""All of split mode's idioms, so that one launch can run any of them."""

import apis  # noqa: F401
import inputs  # noqa: F401
import layers  # noqa: F401
import models  # noqa: F401
import updates  # noqa: F401
from harness import main

if __name__ == "__main__":
    main()
