"""Money, usage, prices and budgets. It is handed something that runs scripts, and needs no more."""

from budgets.budget import Budget
from budgets.price import Price
from budgets.status import BudgetStatus, Forecast
from budgets.tracker import BudgetTracker
from budgets.usage import Usage

__all__ = ["Budget", "BudgetStatus", "BudgetTracker", "Forecast", "Price", "Usage"]
