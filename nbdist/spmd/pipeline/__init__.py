"""Stages: cut each trainer's graph at the plan's modules, and run the pieces as GPipe does."""
