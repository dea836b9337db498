"""What both modes share: the session stand-in, routes, the step, variable sync and the report."""
