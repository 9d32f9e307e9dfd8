"""Defines how a task runs. The package does no I/O: time and randomness are arguments.

A task is its journal, which is a list of events. A worker repeats three things:

1. `fold` computes the task's `TaskState` from the events. Nothing else changes that state.
2. `decide` reads that state, and returns events to record, work to do, or a wait.
3. The worker commits the events, does the work, and records each outcome as another event.

Read `model.events` first, then `decide`, then `calls.machine`. People's interventions become
events in `handrail.judge`, outside this package.
"""
