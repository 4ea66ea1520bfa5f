"""Renderings for people and for programs."""
