"""Environments: their spaces, making one, and stepping many."""
