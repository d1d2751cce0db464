"""Decide what each column's cells hold, and read them as numbers, dates or labels."""
