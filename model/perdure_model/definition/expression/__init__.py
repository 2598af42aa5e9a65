"""CEL, bounded in cost and the same in every process.

Runs replay their expressions, so the value, the error message and the cost of each must never change within a revision
of the definition language. The CEL libraries for Python have no cost limit, iterate maps in an order that differs
between processes, or round large integers, so expressions are parsed and evaluated here.
"""
