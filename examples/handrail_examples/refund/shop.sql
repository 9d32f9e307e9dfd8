CREATE TABLE IF NOT EXISTS customers (
    user_id TEXT PRIMARY KEY, score REAL NOT NULL, earlier_refunds INTEGER NOT NULL
);
CREATE TABLE IF NOT EXISTS orders (
    order_id TEXT PRIMARY KEY, user_id TEXT NOT NULL, cents INTEGER NOT NULL
);
CREATE TABLE IF NOT EXISTS parcels (
    order_id TEXT PRIMARY KEY, delivered INTEGER NOT NULL, abnormal INTEGER NOT NULL,
    updated_at INTEGER NOT NULL
);
-- One row per effect. The unique key is what makes a repeated request harmless.
CREATE TABLE IF NOT EXISTS ledger (
    entry INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, effect TEXT NOT NULL,
    order_id TEXT NOT NULL, cents INTEGER NOT NULL
);

CREATE VIEW IF NOT EXISTS balances AS
SELECT order_id, user_id,
    orders.cents - coalesce(sum(ledger.cents) FILTER (WHERE effect = 'pay'), 0) AS refundable,
    order_id IN (SELECT order_id FROM parcels) AS shipped
FROM orders LEFT JOIN ledger USING (order_id) GROUP BY order_id;

INSERT OR IGNORE INTO customers VALUES
    ('u-good', 118, 0), ('u-borderline', 97, 0), ('u-frequent', 104, 6), ('u-low', 80, 2);
INSERT OR IGNORE INTO orders VALUES
    ('A-1001', 'u-good', 4990),
    ('A-1002', 'u-borderline', 12900),
    ('A-1003', 'u-frequent', 89900),
    ('A-1004', 'u-good', 1500),  -- Not shipped.
    ('A-1005', 'u-low', 25000),
    ('A-1006', 'u-good', 7200);
INSERT OR IGNORE INTO parcels VALUES
    ('A-1001', TRUE, FALSE, strftime('%s', 'now', '-3 days')),
    ('A-1002', TRUE, FALSE, strftime('%s', 'now', '-1 day')),
    ('A-1003', FALSE, FALSE, strftime('%s', 'now', '-30 hours')),  -- Stuck on its way.
    ('A-1005', TRUE, FALSE, strftime('%s', 'now', '-2 days')),
    ('A-1006', TRUE, TRUE, strftime('%s', 'now', '-2 hours'));  -- Damaged.
