"""Pending."""

ADAPTERS = {}
