"""Budgets, fitness and the evolution of encodings."""
