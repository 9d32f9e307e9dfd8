imports: [helpdesk]  # Modules beside this file that define tools and workflows.

models:
  default:  # `handrail dev --model` sets these variables. Or write your own values here.
    kind: ${HANDRAIL_MODEL_KIND:-openai}  # Or tgi.
    url: ${HANDRAIL_MODEL_URL:-http://127.0.0.1:8000/v1}
    name: ${HANDRAIL_MODEL_NAME:-}
    api_key: ${HANDRAIL_MODEL_KEY:-}
    protocol: ${HANDRAIL_MODEL_PROTOCOL:-json}  # Or native, for a model with tool calls of its own.

agents:
  printer:
    instructions: >-
      You are an IT support agent. First call check_printer_status. If the status is offline, call
      restart_printer. Then give the user a final answer. Make one call at a time.
    tools: [check_printer_status, restart_printer]
    limits: {steps: 10}
    examples:  # A small model needs to be shown the procedure. A large model does not.
      - input: Is something wrong with LAB-3? My job is slow.
        calls:
          - tool: check_printer_status
            arguments: {printer_id: LAB-3}
            result: {printer_id: LAB-3, status: online}
        answer: LAB-3 is online, so no restart was needed.
      - input: My printer HQ-77 does not connect.
        calls:
          - tool: check_printer_status
            arguments: {printer_id: HQ-77}
            result: {printer_id: HQ-77, status: offline}
          - tool: restart_printer
            arguments: {printer_id: HQ-77}
            result: {printer_id: HQ-77, result: restarted, status: online}
        answer: HQ-77 was offline. I restarted it and it is online again.

# `handrail dev` makes a key of its own. Anywhere else, say who may submit and who may approve:
# tenants:
#   default:
#     api_keys: ["${APP_KEY}"]
#     operators:
#       alice: {api_key: "${ALICE_KEY}"}
