# The carrier's records are a SQLite file: CARRIER_DATABASE, or carrier.db.
imports: [handrail_examples.delivery.workflow]

tenants:
  shop:
    operators:  # Give each an api_key to intervene over HTTP outside `handrail dev`.
      alice: {}
    groups:
      dispatchers: [alice]
