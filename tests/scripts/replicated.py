"""Runs the named cases of replicate mode, as a script or as the reference in in_turn.py."""

import in_turn
import replicated_fetches  # noqa: F401
import replicated_gradients  # noqa: F401
import replicated_losses  # noqa: F401
import replicated_options  # noqa: F401
import replicated_ranks  # noqa: F401
import replicated_streams  # noqa: F401

if __name__ == "__main__":
    in_turn.main()
