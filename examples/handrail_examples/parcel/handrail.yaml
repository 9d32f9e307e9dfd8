# Start the help desk with `python -m handrail_examples.parcel.backend 9000`,
# and set HELPDESK_URL to http://127.0.0.1:9000. Submit with the customer as `requester`.
imports: [handrail_examples.parcel.workflow]

models:
  default:
    kind: openai
    url: ${HANDRAIL_MODEL_URL}
    name: ${HANDRAIL_MODEL_NAME:-}
    protocol: json
    max_tokens: 200

tools:
  update_ticket:
    description: Put advice and a priority on a ticket, for staff to read.
    parameters:
      type: object
      properties: {ticket_id: {type: string}, advice: {type: string}, priority: {type: string}}
      required: [ticket_id, advice, priority]
    http: {method: PUT, url: "${HELPDESK_URL}/tickets/{ticket_id}"}
    idempotent: true
  send_template:
    description: Send the customer one of the help desk's own messages.
    parameters:
      type: object
      properties:
        ticket_id: {type: string}
        template_id: {type: string}
        variables: {type: object, additionalProperties: {type: string}}
      required: [ticket_id, template_id, variables]
    http: {url: "${HELPDESK_URL}/tickets/{ticket_id}/messages"}
    level: critical
    idempotent: true

tenants:
  shop:
    operators:  # The customers. Give each an api_key to act over HTTP outside `handrail dev`.
      alice: {}
      bob: {}
