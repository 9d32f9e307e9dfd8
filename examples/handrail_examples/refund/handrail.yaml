# Start the shop with `python -m handrail_examples.refund.backend 9000 shop.db`,
# and set SHOP_URL to http://127.0.0.1:9000.
imports: [handrail_examples.refund.workflow]

models:
  default:
    kind: ${HANDRAIL_MODEL_KIND:-openai}
    api_key: ${HANDRAIL_MODEL_KEY:-}
    url: ${HANDRAIL_MODEL_URL}
    name: ${HANDRAIL_MODEL_NAME:-}
    protocol: json
    max_tokens: 200

tools:
  refund_history:
    description: How many refunds this customer has had.
    parameters: {type: object, properties: {user_id: {type: string}}, required: [user_id]}
    http: {method: GET, url: "${SHOP_URL}/customers/{user_id}/history"}
    level: read
    timeout: 3s

tenants:
  shop:
    operators:  # Give each an api_key to intervene over HTTP outside `handrail dev`.
      alice: {}
      bob: {}
    groups:
      refunds: [alice]
      senior_refunds: [bob]

# For reviews in WeCom, set REFUND_CHANNEL=wecom, give each operator their user id, as in
# `accounts: {wecom: alice.wang}`, and uncomment the rest.
#channels:
#  wecom:
#    kind: wecom_app
#    corp_id: ${WECOM_CORP_ID}
#    agent_id: ${WECOM_AGENT_ID}
#    secret: ${WECOM_SECRET}
#    token: ${WECOM_TOKEN}
#    encoding_aes_key: ${WECOM_AES_KEY}
#    base_url: ${WECOM_URL:-https://qyapi.weixin.qq.com/cgi-bin}
