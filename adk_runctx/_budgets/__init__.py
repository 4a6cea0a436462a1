"""Root budgets, their chains, and the stores that keep their counts."""
