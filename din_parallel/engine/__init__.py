"""What both modes need behind a session: its private copy, its variables and the report."""
