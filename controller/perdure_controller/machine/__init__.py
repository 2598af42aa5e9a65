"""The execution state machine. It does no I/O and reads no clock.

A transition is a function of a `Run`, whose `now` the host has set, and a request. It changes the run and adds to
the run's open record. Timers, transfer tasks and the outbox are derived from the state.
"""
