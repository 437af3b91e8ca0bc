"""Reads a checkpoint by what it stores, and checks that against the model."""
