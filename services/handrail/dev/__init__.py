"""Runs Redis, RabbitMQ, a model and the services locally, for `demo`, `dev` and the tests."""
