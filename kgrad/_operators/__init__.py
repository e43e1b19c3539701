"""Each derivative once, in one table, with the shortcuts beside it."""
