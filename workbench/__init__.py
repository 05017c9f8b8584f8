"""Quant Workbench."""
