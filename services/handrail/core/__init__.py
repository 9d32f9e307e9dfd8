"""What a task means, with no I/O: time and randomness are arguments.

`fold.apply` is the only way state changes, `decide.decide` says what happens next, and
`judge.judge` rules on what a person asks for.
"""
