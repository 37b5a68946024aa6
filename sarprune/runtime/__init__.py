"""The code that goes to the board: Python 3.6, and no imports from the rest of the package."""
