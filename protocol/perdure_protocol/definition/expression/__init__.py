"""CEL, bounded in cost and the same in every process.

The library parses and computes. By itself it has no cost limit, iterates maps in an order that differs between
processes, takes quadratic time over `map` and `filter`, and copies every variable on each call. So an expression
is cut at its lookups, macros and added functions. Those run here, on a meter, and hand the library only the values
that its operators need.
"""
