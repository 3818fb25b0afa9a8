"""Keeps calls, runs and events in SQL, and answers questions about them.

The write side (`writer`, `rows`, `database`, `totals`, `upkeep`) uses the database's driver alone,
so that a process which only makes calls never loads SQLAlchemy.
"""
