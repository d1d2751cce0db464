"""`fit`, its result and the summary."""
