"""Defines the Prometheus metrics for cards and result webhooks."""

from prometheus_client import Counter, Gauge

CARDS = Counter("handrail_cards", "Attempts to send a card.", ["channel", "result"])
CARD_UPDATES = Counter("handrail_card_updates", "Attempts to update a card.", ["channel", "result"])
RESULT_WEBHOOKS = Counter("handrail_result_webhooks", "Attempts to post a result.", ["result"])
LEADING = Gauge("handrail_channel_leading", "1 where this replica leads a channel.", ["channel"])
