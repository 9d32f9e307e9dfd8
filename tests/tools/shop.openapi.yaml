openapi: 3.0.3
info: {title: Shop, version: 2026-01-01}
servers:
  - {url: "http://127.0.0.1:{port}/v1", variables: {port: {default: "9000"}}}
paths:
  /orders/{order-id}:
    parameters:
      - $ref: "#/components/parameters/OrderId"
    get:
      operationId: getOrder
      summary: Find an order.
      parameters:
        - {name: expand, in: query, schema: {type: array, items: {type: string}}}
        - {name: fields, in: query, explode: false, schema: {type: array}}
        - {name: X-Trace, in: header, schema: {type: string}}
        - {name: X-Api-Key, in: header, required: true, schema: {type: string}}
      responses: {200: {description: The order.}}
    delete:
      responses: {204: {description: Gone.}}
  /refunds:
    post:
      operationId: refunds.create
      requestBody:
        content:
          application/json: {schema: {$ref: "#/components/schemas/Refund"}}
  /notes:
    post:
      operationId: note
      requestBody:
        content:
          application/x-www-form-urlencoded: {schema: {properties: {text: {type: string}}}}
    put:
      operationId: upload
      requestBody: {content: {image/png: {}}}
    patch:
      operationId: remote
      requestBody: {$ref: "other.yaml#/Body"}
components:
  parameters:
    OrderId: {name: order-id, in: path, description: Such as A-1., schema: {type: string}}
  schemas:
    Refund:
      type: object
      required: [id, cents]
      properties:
        id: {type: string, readOnly: true}
        cents: {type: integer, minimum: 0, exclusiveMinimum: true}
        reason: {type: string, nullable: true}
        line: {$ref: "#/components/schemas/Line"}
    Line:
      type: object
      properties:
        sku: {type: string}
        parts: {type: array, items: {$ref: "#/components/schemas/Line"}}
