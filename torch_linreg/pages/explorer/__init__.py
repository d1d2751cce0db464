"""The explorer: one feature of a table at a time, with the descent running in the page."""
