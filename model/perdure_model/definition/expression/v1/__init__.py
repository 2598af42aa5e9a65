"""Expressions as revision 1 evaluated them, for the runs that started under it. Do not fix anything here.

Those runs replay only if each expression gives the same value, error and cost as it did, wrong answers included.
An expression is cut at its lookups, macros and added functions, and the `cel` library computes the rest.
"""
