"""Resizing and sampling images, and detection."""
