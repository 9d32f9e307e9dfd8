# Each case runs in the test kit and on a real fleet, with the project of test_parity.py.
agent: agent
tools:
  look: {returns: {stock: 3}}
  hold: {returns: {hold_id: h1}}
  hold.undo: {returns: released}
  pay: {returns: paid}
  pay.guard: {returns: true}

cases:
  - name: parallel reads
    input: a
    model: [{calls: [{look: {sku: A}}, {look: {sku: B}}]}, {says: Three of each.}]
    expect: {calls: [{look: {sku: A}}, {look: {sku: B}}], writes: []}
  - name: approved
    input: b
    model: [{calls: {pay: {cents: 5}}}, {says: Paid.}]
    people: [{do: approve, by: bob, refused: not_entitled}, {do: approve, by: alice}]
    expect: {writes: [{pay: {cents: 5}}]}
  - name: rejected
    input: c
    model: [{calls: {pay: {cents: 5}}}, {says: Not paid.}]
    people: [{do: reject, comment: too much}]
    expect: {writes: []}
  - name: modified
    input: d
    model: [{calls: {pay: {cents: 5}}}, {says: Paid less.}]
    people: [{do: modify, params: {cents: 4}}, approve]
    expect: {writes: [{pay: {cents: 4}}]}
  - name: skipped
    input: e
    model: [{calls: {pay: {cents: 5}}}, {says: Paid by hand.}]
    people: [{do: override, result: by hand}]
    expect: {writes: []}
  - name: expired and undone
    input: f
    model: [{calls: hold}, {calls: close}]
    people: [silence]
    expect: {status: aborted, error: approval_expired, writes: [hold, hold.undo]}
  - name: refused by its guard
    input: g
    model: [{calls: {pay: {cents: 5}}}, {says: Frozen.}]
    tools: {pay.guard: {returns: the account is frozen}}
    expect: {writes: []}
  - name: mistakes of the model
    input: h
    model:
      - calls: lok
      - calls: {pay: {cents: five}}
      - garbled: It is
      - says: Sorry.
    expect: {writes: []}
  - name: outages
    input: i
    model: [{unavailable: down}, {calls: look}, {calls: hold}, {says: No hold.}]
    tools:
      look: [{unavailable: busy, times: 1}, {returns: 1}]
      hold: {fails: no such card}
    expect: {calls: [look, look, hold]}
  - name: model gone
    input: j
    model: [{calls: hold}, {fails: bad key}]
    expect: {status: failed, error: model_failed, writes: [hold, hold.undo]}
  - name: unknown outcome settled by a person
    input: k
    model: [{calls: hold}, {says: Held.}]
    tools: {hold: {no_reply: lost}}
    people: [{do: happened, result: {hold_id: h2}}]
    expect: {writes: [hold]}
  - name: unknown outcome reconciled
    input: l
    model: [{calls: ship}, {says: Shipped.}]
    tools:
      ship: [{no_reply: lost, times: 1}, {returns: shipped}]
      ship.reconcile: {returns: {happened: false}}
    expect: {calls: [ship, ship.reconcile, ship]}
  - name: aborted during a write
    input: m
    model: [{calls: hold}]
    people: [{do: abort, during: hold}]
    expect: {status: aborted, writes: [hold, hold.undo]}
  - name: question
    input: n
    model: [{calls: {ask_user: {question: Which?}}}, {says: The red one.}]
    people: [{do: answer, result: red}]
  - name: going in circles
    input: o
    model: [{calls: look}, {calls: look}, {calls: look}, {says: I do not know.}]
    expect: {error: no_progress}
  - name: dry run
    input: p
    dry_run: true
    model: [{calls: {pay: {cents: 5}}}, {says: Would pay.}]
    expect: {writes: []}
  - name: left waiting
    input: q
    model: [{calls: {pay: {cents: 5}}}]
    expect: {status: waiting}
  - name: workflow paid
    agent: order
    input: {cents: 5}
    people: [approve]
    expect: {outcome: paid, output: {cents: 5}, steps: [hold, decide, pay, paid]}
  - name: workflow rewound
    agent: order
    input: {cents: 5}
    people: [{do: modify, step: hold, params: {cents: 0}}]
    expect: {outcome: free, writes: [hold, hold.undo, hold]}
  - name: workflow aborted in its sleep
    agent: order
    input: {cents: 500}
    people: [{do: abort, during: cool_off}]
    expect: {status: aborted, writes: [hold, hold.undo]}
