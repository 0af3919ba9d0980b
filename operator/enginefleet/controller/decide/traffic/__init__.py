"""Decides how requests reach a model's pods."""
