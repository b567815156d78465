"""Laying out messages as text and as HTML."""
