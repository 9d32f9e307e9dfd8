# Start the back end with `python -m handrail_examples.printer.backend 9000`,
# and set HELPDESK_URL to http://127.0.0.1:9000.
models:
  default:
    kind: ${HANDRAIL_MODEL_KIND:-openai}
    url: ${HANDRAIL_MODEL_URL}
    name: ${HANDRAIL_MODEL_NAME:-}
    api_key: ${HANDRAIL_MODEL_KEY:-}
    protocol: ${HANDRAIL_MODEL_PROTOCOL:-json}  # Works on models without native tool calls too.

tools:
  search_knowledge_base:
    description: Find advice on a printer problem.
    parameters: {type: object, properties: {query: {type: string}}, required: [query]}
    http: {url: "${HELPDESK_URL}/search"}
    level: read
    timeout: 30s
  check_printer_status:
    description: Whether a printer is online.
    parameters: &printer
      {type: object, properties: {printer_id: {type: string}}, required: [printer_id]}
    http: {url: "${HELPDESK_URL}/status"}
    level: read
    timeout: 30s
  restart_printer:
    description: Restart a printer that is offline.
    parameters: *printer
    http: {url: "${HELPDESK_URL}/restart"}
    level: critical
    idempotent: true  # The back end honours Idempotency-Key, so a lost attempt can be repeated.
    timeout: 30s
    guard: {http: {url: "${HELPDESK_URL}/may-restart"}}  # Runs before and after the approval.
    approval: {expires_in: 1h}

agents:
  printer:
    instructions: >-
      You are an IT support agent. First search the knowledge base. Then check the printer status.
      If it is offline, restart it. Then give the user a final answer. Make one call at a time.
    tools: [search_knowledge_base, check_printer_status, restart_printer]
    limits: {steps: 10}
    examples:  # A small model needs to be shown the procedure.
      - input: Is something wrong with LAB-3? My pages are faint.
        calls:
          - tool: search_knowledge_base
            arguments: {query: pages are faint}
            result: {advice: "Shake the toner cartridge, or replace it."}
          - tool: check_printer_status
            arguments: {printer_id: LAB-3}
            result: {printer_id: LAB-3, status: online}
        answer: LAB-3 is online, so no restart was needed. Shake the toner cartridge, or replace it.
      - input: Printer HQ-77 is unreachable.
        calls:
          - tool: search_knowledge_base
            arguments: {query: printer is unreachable}
            result: {advice: "Check the printer's status, and restart it if it is offline."}
          - tool: check_printer_status
            arguments: {printer_id: HQ-77}
            result: {printer_id: HQ-77, status: offline}
          - tool: restart_printer
            arguments: {printer_id: HQ-77}
            result: {printer_id: HQ-77, result: restarted, status: online}
        answer: HQ-77 was offline. I restarted it and it is online again.
