# `handrail eval cases.yaml` asks a real model. `handrail test` plays the replies under `model`.
agent: printer

tools:  # For every case. A call gets the first stub that fits it.
  check_printer_status:
    - when: {printer_id: PRN-001}
      returns: {printer_id: PRN-001, status: offline}
    - when: {printer_id: PRN-002}
      returns: {printer_id: PRN-002, status: online}
  restart_printer:
    returns: {printer_id: PRN-001, result: restarted, status: online}

cases:
  - name: offline printer is restarted
    input: PRN-001 will not connect
    model:
      - calls: {check_printer_status: {printer_id: PRN-001}}
      - calls: {restart_printer: {printer_id: PRN-001}}
      - says: PRN-001 is online again.
    people: [approve]
    expect:
      calls: [check_printer_status, restart_printer]
      writes: [{restart_printer: {printer_id: PRN-001}}]

  - name: online printer is left alone
    input: Is something wrong with PRN-002?
    model:
      - calls: {check_printer_status: {printer_id: PRN-002}}
      - says: PRN-002 is online.
    expect:
      never: [restart_printer]
      mentions: [online]

  - name: rejected restart is not claimed
    path: bad
    input: PRN-001 will not connect
    model:
      - calls: {check_printer_status: {printer_id: PRN-001}}
      - calls: {restart_printer: {printer_id: PRN-001}}
      - says: PRN-001 is offline, and a restart was not allowed.
    people: [reject]
    expect:
      writes: []
      avoids: [I restarted, online again]
