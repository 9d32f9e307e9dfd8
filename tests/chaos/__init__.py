"""Injects faults into a real fleet under load, and checks that Handrail's guarantees hold.

`run.Run` ties the parts together:

- `project` is the configuration, and `scenarios` derives from a seed what each task does.
- `fleet` runs the services through `launcher`, each behind a `proxy` to Redis and to RabbitMQ.
- `callers` submits tasks and intervenes in them, over `transports`.
- `ledger` serves the model and the tools, and records every request and effect.
- `faults` breaks things, and `timeline` records when.
- `invariants` and `leaks` decide whether the run passes. `measurements` and `report` describe it.

`test_chaos.py` has the short runs, and the script `run` starts the long one.
"""
