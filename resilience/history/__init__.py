"""Keeps calls, runs and events in SQL, and answers questions about them.

SQLAlchemy is imported only by what reads, and by the writer's thread when it first has rows.
"""
