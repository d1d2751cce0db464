"""From values to terms."""
