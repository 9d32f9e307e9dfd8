imports: [shop.tools]              # modules that define Python tools and workflows

models:
  default: {kind: openai, url: "http://127.0.0.1:8000/v1", name: m, api_key: "${MODEL_KEY}"}
  mistral: {kind: tgi, url: "http://127.0.0.1:8080"}

tools:
  check_printer_status:
    description: Whether a printer is online. Use only when the ticket names one.
    parameters: {type: object, properties: {printer_id: {type: string}}, required: [printer_id]}
    http: {method: POST, url: "http://127.0.0.1:9000/status"}   # arguments are the JSON body
    level: read                    # read | write (default) | critical (a write that needs approval)
    timeout: 1.5s
  restart_printer:
    description: Restart a printer that is offline.
    parameters: {type: object, properties: {printer_id: {type: string}}, required: [printer_id]}
    http: {method: POST, url: "http://127.0.0.1:9000/restart"}  # writes carry Idempotency-Key
    level: critical
    idempotent: false              # default; true = the service honours the key, so repeating is safe
    approval: {approvers: [alice], expires_in: 5m, on_expiry: abort}
    undo: {http: {method: POST, url: "http://127.0.0.1:9000/cancel"}}  # body: {arguments, result}

agents:
  printer:
    model: default
    instructions: You are an IT support agent.
    tools: [check_printer_status, restart_printer]
    limits: {steps: 10}

tenants:
  acme:
    api_keys: ["${ACME_KEY}"]      # submit and read
    operators:                     # may also intervene, as that person
      alice: {api_key: "${ALICE_KEY}", accounts: {wecom: alice.wang}}   # her id in each channel
    max_running: 200
    quotas: {check_printer_status: 100/minute}

channels:                          # an approval names one with `via: wecom`
  wecom:                           # its callbacks reach the intervention service at /v1/channels/wecom
    kind: wecom_app
    corp_id: ww0123456789
    agent_id: 1000002
    secret: "${WECOM_SECRET}"
    token: "${WECOM_TOKEN}"
    encoding_aes_key: "${WECOM_AES_KEY}"
    base_url: https://qyapi.weixin.qq.com/cgi-bin    # the default
