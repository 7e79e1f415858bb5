"""Readers for weight files, and for each way in which they store quantised weights."""
